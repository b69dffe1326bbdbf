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
from anyreduce._log import name_ranks
from anyreduce._process.child import is_alive
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.connections import Connections, not_anyreduce
from anyreduce._rendezvous.deadline import POLL_INTERVAL, REPORT_DELAY, Deadline
from anyreduce._rendezvous.frames import failure_frame
from anyreduce._rendezvous.listener import Listener, Peer, send_hello, token_digest
from anyreduce._rendezvous.monitor import raise_if_a_rank_is_to_blame, watch
from anyreduce._rendezvous.sockets import LOOPBACK, close_on_fork, enable_keepalive, outward_address

T = TypeVar("T")

_CONNECT_TIMEOUT = 3.0


class Rendezvous:
    def __init__(
        self,
        config: RendezvousConfig,
        links: Connections,
        timeout: float,
        outward: str | None = None,
    ) -> None:
        self.rank, self.world_size = config.rank, config.world_size
        self.address, self.token = config.address, config.token
        self.timeout = timeout
        self._links, self._outward = links, outward

    def gather(
        self, value: object = None, doing: str = "at start-up", timeout: float | None = None
    ) -> list[Any]:
        """Every rank's value, in rank order."""
        timeout = timeout or self.timeout
        if self.rank == 0:
            received = self._links.receive(Deadline(timeout, doing))
            values = [value, *(json.loads(received[rank]) for rank in sorted(received))]
            message = json.dumps(values).encode()
            self._links.send(message)
        else:
            self._links.send(json.dumps(value).encode())
            message = self._links.receive(Deadline(timeout + REPORT_DELAY, doing))[0]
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
def join_rendezvous(config: RendezvousConfig, timeout: float) -> Iterator[Rendezvous]:
    links = Connections(config.rank)
    try:
        join = _receive_guests if config.rank == 0 else _visit_host
        sockets = join(config, links, Deadline(timeout, "to join"))
        outward = {sock: address for sock in sockets if (address := outward_address(sock))}
        for sock in outward:
            enable_keepalive(sock, timeout)
        yield Rendezvous(config, links, timeout, next(iter(outward.values()), None))
    except BaseException as error:
        links.report(error)
        raise
    finally:
        links.close()


def _receive_guests(
    config: RendezvousConfig, links: Connections, deadline: Deadline
) -> list[socket.socket]:
    missing, sockets = set(range(1, config.world_size)), []
    with contextlib.closing(Listener(config.open_listener(), config.token)) as door:
        while missing:
            links.check()
            deadline.check(missing)
            for guest in door.admit(POLL_INTERVAL):
                _require_expected(guest, missing, config)
                missing.remove(guest.rank)
                links.add(guest.rank, guest.sock)
                sockets.append(guest.sock)
                links.send(token_digest(config.token, "host"), [guest.rank])
                if missing:
                    links.send(json.dumps(sorted(missing)).encode())
    # Only now, so that a rank that goes on to a second meeting cannot send_hello at this door.
    links.send(b"[]")
    return sockets


def _require_expected(guest: Peer, missing: set[int], config: RendezvousConfig) -> None:
    if guest.world_size != config.world_size:
        problem = (
            f"Rank {guest.rank} counts {guest.world_size} ranks, "
            f"and rank 0 counts {config.world_size}."
        )
    elif guest.rank not in missing:
        problem = f"Two processes claim to be rank {guest.rank}."
    else:
        return
    reason = f"{problem}\nCheck RANK and WORLD_SIZE, and give each job a MASTER_PORT of its own."
    with guest.sock, contextlib.suppress(OSError):
        guest.sock.send(failure_frame(reason))
    raise CollectiveError(reason)


def _visit_host(
    config: RendezvousConfig, links: Connections, deadline: Deadline
) -> list[socket.socket]:
    while (sock := _try_to_connect(config)) is None:
        if config.starter and not is_alive(config.starter):
            raise CollectiveError("Lost rank 0 before it had joined: look in its own output.")
        deadline.check([0])
        time.sleep(POLL_INTERVAL / 4)
    links.add(0, sock)
    if not hmac.compare_digest(links.receive(deadline)[0], token_digest(config.token, "host")):
        raise CollectiveError(
            f"What answers on port {config.port} does not know this job's token.\n"
            "Give this job a MASTER_PORT that no other program uses."
        )
    missing = [0]
    while missing:
        try:
            missing = msgspec.json.decode(links.receive(deadline, blame=missing)[0], type=list[int])
        except (ValueError, msgspec.DecodeError):
            raise not_anyreduce(0) from None
    return [sock]


def _try_to_connect(config: RendezvousConfig) -> socket.socket | None:
    try:
        sock = socket.create_connection((config.address, config.port), _CONNECT_TIMEOUT)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            return None
        raise CollectiveError(
            f"The address of rank 0, {config.address!r}, cannot be looked up: "
            f"{error.strerror}.\nCheck MASTER_ADDR."
        ) from error
    except OSError:
        return None
    with contextlib.suppress(OSError):
        # While nothing listens on a local port, the kernel can connect a socket to itself.
        if sock.getsockname() != sock.getpeername():
            send_hello(close_on_fork(sock), config.token, config.rank, config.world_size)
            return sock
    sock.close()
    return None
