"""The rendezvous at start-up: each rank connects to rank 0, which passes JSON between them."""

import contextlib
import hmac
import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from anyreduce._errors import AnyReduceError, CollectiveError, error_named, restated
from anyreduce._log import descriptor_advice, name_ranks, summarize
from anyreduce._process.child import is_alive
from anyreduce._process.job import note_joining
from anyreduce._process.timeouts import POLL_INTERVAL, REPORT_DELAY
from anyreduce._rendezvous.config import RendezvousConfig, new_token
from anyreduce._rendezvous.connections import failure_frame, not_anyreduce
from anyreduce._rendezvous.deadline import Deadline
from anyreduce._rendezvous.listener import SAME_TOKEN, Listener, Peer, send_hello, token_digest
from anyreduce._rendezvous.monitor import PeerMonitor
from anyreduce._rendezvous.sockets import LOOPBACK, close_on_fork, enable_keepalive, outward_address

_CONNECT_TIMEOUT = 3.0


class Rendezvous:
    """The ranks of one job, once all have connected.

    Attributes:
        keep_open: Set it to keep the connections after start-up, for as long as the group.
    """

    def __init__(
        self, config: RendezvousConfig, monitor: PeerMonitor, timeout: float, outward: str | None
    ) -> None:
        self.rank, self.world_size = config.rank, config.world_size
        self.address, self.token = config.address, config.token
        self.monitor, self.timeout, self.keep_open = monitor, timeout, False
        self._outward = outward

    def gather(self, value: object = None) -> list[Any]:
        """Return every rank's JSON value, in rank order."""
        return self.monitor.gather(value, "at start-up", self.timeout)

    def renew_token(self) -> None:
        """Have each rank prove that it has the token, and go on with one for this job alone.

        A token can outlast a job, and whoever once held the port has seen a greeting to repeat.
        """
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # It need not be JSON.
            nonces = self.gather(own := new_token())
            self.token += json.dumps(nonces)
            due = [token_digest(self.token, f"rank {n}").hex() for n in range(self.world_size)]
            if own in nonces and self.gather(due[self.rank]) == due:
                return
        raise CollectiveError(f"A process has joined without this job's token.\n{SAME_TOKEN}")

    def agree_on_own_address(self) -> str:
        """Return the address at which the other ranks can reach this one. All must call this.

        It is the address by which this rank reached rank 0 or, on rank 0's host, the one by
        which a rank of another host did.
        """
        of_rank_0 = self.gather(self._outward)[0]
        return self._outward or of_rank_0 or LOOPBACK

    def gather_results(self, step: Callable[[], object]) -> list[Any]:
        """Return every rank's `step()`. If it fails on any rank, all raise the same error."""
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
    """Wait for every rank to join. An error inside the block is reported to the others."""
    monitor, keep_open = PeerMonitor(config.rank, config.names), False
    if config.world_size > 1:
        note_joining()
    try:
        join = _accept_peers if config.rank == 0 else _connect_to_rank_0
        sockets = join(config, monitor, Deadline(timeout, "to join"))
        outward = {sock: address for sock in sockets if (address := outward_address(sock))}
        for sock in outward:
            enable_keepalive(sock, timeout)
        rendezvous = Rendezvous(config, monitor, timeout, next(iter(outward.values()), None))
        rendezvous.renew_token()
        yield rendezvous
        keep_open = rendezvous.keep_open
    except BaseException as error:
        if advice := descriptor_advice(error):
            cause = CollectiveError(f"Rank {config.rank} cannot join: {summarize(error)}\n{advice}")
            monitor.report(cause)
            raise cause from error
        monitor.report(error)
        raise
    finally:
        if not keep_open:
            monitor.close()


def _accept_peers(
    config: RendezvousConfig, monitor: PeerMonitor, deadline: Deadline
) -> list[socket.socket]:
    missing, sockets = set(range(1, config.world_size)), []
    with contextlib.closing(Listener(config.open_listener(), config.token)) as listener:
        while missing:
            monitor.check()
            require_not_exited(missing, config.has_exited)
            try:
                deadline.check(monitor.named(missing))
            except CollectiveError as error:
                if listener.has_refused:
                    raise restated(error, f"{error}\nA process was refused. {SAME_TOKEN}") from None
                raise
            for peer in listener.accept(POLL_INTERVAL):
                _require_expected(peer, missing, config)
                missing.remove(peer.rank)
                monitor.connections.add(peer.rank, peer.sock)
                sockets.append(peer.sock)
                monitor.send(token_digest(config.token, "server"), [peer.rank])
                if missing:
                    monitor.send(json.dumps(sorted(missing)).encode())
    # Only now, so that a rank that goes on to a second rendezvous cannot reach this listener.
    monitor.send(b"[]")
    return sockets


def require_not_exited(ranks: Iterable[int], has_exited: Callable[[int], bool] | None) -> None:
    if has_exited and (exited := list(filter(has_exited, ranks))):
        raise CollectiveError(
            f"Lost {name_ranks(exited)}: it ended, with no error, before it had joined.\n"
            "Every rank must open the group. Look for an early return or exit()."
        )


def _require_expected(peer: Peer, missing: set[int], config: RendezvousConfig) -> None:
    if peer.world_size != config.world_size:
        problem = (
            f"Rank {peer.rank} counts {peer.world_size} ranks, "
            f"and rank 0 counts {config.world_size}."
        )
    elif peer.rank not in missing:
        problem = f"Two processes claim to be rank {peer.rank}."
    else:
        return
    fix = "Check RANK and WORLD_SIZE, and give each job a MASTER_PORT of its own."
    error = CollectiveError(f"{problem}\n{fix}")
    with peer.sock, contextlib.suppress(OSError):
        peer.sock.send(failure_frame(error))
    raise error


def _connect_to_rank_0(
    config: RendezvousConfig, monitor: PeerMonitor, deadline: Deadline
) -> list[socket.socket]:
    while (sock := _try_to_connect(config)) is None:
        if config.starter and not is_alive(config.starter):
            raise CollectiveError("Lost rank 0 before it had joined: look in its own output.")
        require_not_exited(range(config.world_size), config.has_exited)
        deadline.check(monitor.named([0]), blocked=_CONNECT_TIMEOUT)
        time.sleep(POLL_INTERVAL / 4)
    monitor.connections.add(0, sock)
    if not hmac.compare_digest(monitor.receive(deadline)[0], token_digest(config.token, "server")):
        raise CollectiveError(
            f"What answers on port {config.port} does not know this job's token.\n"
            f"Give this job a MASTER_PORT that no other program uses. {SAME_TOKEN}"
        )
    missing = [0]
    while missing:
        try:
            missing = msgspec.json.decode(
                monitor.receive(deadline, late=missing)[0], type=list[int]
            )
        except (ValueError, msgspec.DecodeError):
            raise not_anyreduce(0) from None
        except CollectiveError as error:
            # Rank 0 repeats a failure to all. If it is silent, it is the one that holds them up.
            monitor.report(error)
            deadline.extend(REPORT_DELAY)
            while True:  # Until it raises either of those.
                monitor.receive(deadline)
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
    except OSError as error:
        if descriptor_advice(error):
            raise
        return None
    with contextlib.suppress(OSError):
        # While nothing listens on a local port, the kernel can connect a socket to itself.
        if sock.getsockname() != sock.getpeername():
            send_hello(close_on_fork(sock), config.token, config.rank, config.world_size)
            return sock
    sock.close()
    return None
