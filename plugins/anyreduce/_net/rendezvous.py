"""Where ranks meet at start-up: each connects to rank 0, which passes JSON between them."""

import contextlib
import hmac
import json
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from anyreduce._errors import AnyReduceError, CollectiveError, error_named
from anyreduce._messages import name_ranks
from anyreduce._net.door import Door, Guest, knock, proof
from anyreduce._net.frames import failure_frame
from anyreduce._net.invitation import Invitation
from anyreduce._net.links import Links, not_anyreduce
from anyreduce._net.patience import GRACE_FOR_NEWS, SLICE, Patience
from anyreduce._net.sockets import LOOPBACK, adopt, limit_silence, outward_address
from anyreduce._net.watching import raise_if_a_rank_is_to_blame, watch
from anyreduce._processes import is_alive

T = TypeVar("T")

_CONNECT_TIMEOUT = 3.0


class Rendezvous:
    def __init__(
        self, invitation: Invitation, links: Links, timeout: float, outward: str | None = None
    ) -> None:
        self.rank, self.world_size = invitation.rank, invitation.world_size
        self.address, self.token = invitation.address, invitation.token
        self.timeout = timeout
        self._links, self._outward = links, outward

    def gather(
        self, value: object = None, doing: str = "at start-up", timeout: float | None = None
    ) -> list[Any]:
        """Every rank's value, in rank order."""
        timeout = timeout or self.timeout
        if self.rank == 0:
            received = self._links.receive(Patience(timeout, doing))
            values = [value, *(json.loads(received[rank]) for rank in sorted(received))]
            message = json.dumps(values).encode()
            self._links.send(message)
        else:
            self._links.send(json.dumps(value).encode())
            message = self._links.receive(Patience(timeout + GRACE_FOR_NEWS, doing))[0]
        return list(json.loads(message))

    def agree_on_own_address(self) -> str:
        """Where the other ranks can reach this one. Every rank must call this.

        It is the address by which this rank reached rank 0 or, on rank 0's host, the one by
        which a rank of another host did.
        """
        of_rank_0 = self.gather(self._outward)[0]
        return self._outward or of_rank_0 or LOOPBACK

    def check(self, *, deaths: bool) -> None:
        self._links.check(deaths=deaths)

    def watch(self, call: Callable[[], T]) -> T:
        """For a call into torch that needs the other ranks."""
        return watch(call, self.rank, self.timeout, self._links.check)

    def raise_if_a_rank_is_to_blame(self, error: Exception, started: float) -> None:
        raise_if_a_rank_is_to_blame(error, started, self.timeout, self._links.check)

    def report(self, error: BaseException) -> None:
        self._links.report(error)

    def gather_results(self, step: Callable[[], object]) -> list[Any]:
        """Every rank's `step()`. If it fails on any rank, all raise the same error."""
        own_error = None
        try:
            outcome = {"result": step()}
        except CollectiveError:  # A rank is lost, and would only be waited for again.
            raise
        except AnyReduceError as error:
            own_error = error
            outcome = {"kind": type(error).__name__, "message": str(error)}
        outcomes = self.gather(outcome)
        if first := next((outcome for outcome in outcomes if "kind" in outcome), None):
            failed = [rank for rank, outcome in enumerate(outcomes) if outcome == first]
            where = "" if len(failed) == self.world_size else f"On {name_ranks(failed)}: "
            raise error_named(first["kind"])(where + first["message"]) from own_error
        return [outcome["result"] for outcome in outcomes]


@contextlib.contextmanager
def meet(invitation: Invitation, timeout: float) -> Iterator[Rendezvous]:
    links = Links(invitation.rank)
    try:
        join = _receive_guests if invitation.rank == 0 else _visit_host
        sockets = join(invitation, links, Patience(timeout, "to join"))
        outward = {sock: address for sock in sockets if (address := outward_address(sock))}
        for sock in outward:
            limit_silence(sock, timeout)
        yield Rendezvous(invitation, links, timeout, next(iter(outward.values()), None))
    except BaseException as error:
        links.report(error)
        raise
    finally:
        links.close()


def _receive_guests(
    invitation: Invitation, links: Links, patience: Patience
) -> list[socket.socket]:
    missing, sockets = set(range(1, invitation.world_size)), []
    with contextlib.closing(Door(invitation.open_listener(), invitation.token)) as door:
        while missing:
            links.check()
            patience.check(missing)
            for guest in door.admit(SLICE):
                _require_expected(guest, missing, invitation)
                missing.remove(guest.rank)
                links.add(guest.rank, guest.sock)
                sockets.append(guest.sock)
                links.send(proof(invitation.token, "host"), [guest.rank])
                if missing:
                    links.send(json.dumps(sorted(missing)).encode())
    # Only now, so that a rank that goes on to a second meeting cannot knock at this door.
    links.send(b"[]")
    return sockets


def _require_expected(guest: Guest, missing: set[int], invitation: Invitation) -> None:
    if guest.world_size != invitation.world_size:
        problem = (
            f"Rank {guest.rank} counts {guest.world_size} ranks, "
            f"and rank 0 counts {invitation.world_size}."
        )
    elif guest.rank not in missing:
        problem = f"Two processes claim to be rank {guest.rank}."
    else:
        return
    reason = f"{problem}\nCheck RANK and WORLD_SIZE, and give each job a MASTER_PORT of its own."
    with guest.sock, contextlib.suppress(OSError):
        guest.sock.send(failure_frame(reason))
    raise CollectiveError(reason)


def _visit_host(invitation: Invitation, links: Links, patience: Patience) -> list[socket.socket]:
    while (sock := _try_to_connect(invitation)) is None:
        if invitation.starter and not is_alive(invitation.starter):
            raise CollectiveError("Lost rank 0 before it had joined: look in its own output.")
        patience.check([0])
        time.sleep(SLICE / 4)
    links.add(0, sock)
    if not hmac.compare_digest(links.receive(patience)[0], proof(invitation.token, "host")):
        raise CollectiveError(
            f"What answers on port {invitation.port} does not know this job's token.\n"
            "Give this job a MASTER_PORT that no other program uses."
        )
    missing = [0]
    while missing:
        try:
            missing = msgspec.json.decode(links.receive(patience, blame=missing)[0], type=list[int])
        except (ValueError, msgspec.DecodeError):
            raise not_anyreduce(0) from None
    return [sock]


def _try_to_connect(invitation: Invitation) -> socket.socket | None:
    try:
        sock = socket.create_connection((invitation.address, invitation.port), _CONNECT_TIMEOUT)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            return None
        raise CollectiveError(
            f"The address of rank 0, {invitation.address!r}, cannot be looked up: "
            f"{error.strerror}.\nCheck MASTER_ADDR."
        ) from error
    except OSError:
        return None
    with contextlib.suppress(OSError):
        # While nothing listens on a local port, the kernel can connect a socket to itself.
        if sock.getsockname() != sock.getpeername():
            knock(adopt(sock), invitation.token, invitation.rank, invitation.world_size)
            return sock
    sock.close()
    return None
