"""Detects a dead, late or failed rank over our own sockets, which NCCL and Gloo report late."""

import atexit
import copy
import json
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from anyreduce._errors import CollectiveError, is_timeout, restated, timeout_error
from anyreduce._log import LOOK_IN_ITS_OUTPUT, name_ranks, summarize
from anyreduce._process.shutdown import exit_after_grace
from anyreduce._process.timeouts import POLL_INTERVAL, REPORT_DELAY, Stopwatch, polling
from anyreduce._rendezvous.config import WHOLE_JOB
from anyreduce._rendezvous.connections import MESSAGE, Connections, failure_frame, frame
from anyreduce._rendezvous.deadline import Deadline

T = TypeVar("T")

# A peer may finish its last operation and exit while another's signal is still on its way here.
_EXIT_GRACE = 0.3
# A socket of torch's can show a death before ours show whose it was.
_DETECTION_DELAY = 1.0
# At exit. Rank 0 gives up first, since the others may be waiting for its store to go.
_WAIT_FOR_PEERS, _WAIT_FOR_RANK_0 = 2.0, 5.0


def describe_failure(rank: int, error: BaseException) -> CollectiveError:
    """Return what the other ranks are to raise."""
    if isinstance(error, CollectiveError):  # It names the rank at fault, which may be another.
        return restated(error, str(error))
    return CollectiveError(f"The group failed on rank {rank}, with {summarize(error)}")


def start_thread(call: Callable[[], T], name: str) -> tuple[threading.Thread, Future[T]]:
    """Make `call` on a thread that can be abandoned. An executor's would hold up the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread, outcome


class PeerMonitor:
    """Waits for other ranks, and raises CollectiveError if one is lost, late or has failed.

    At the rendezvous, its connections run between rank 0 and each other rank. Those of shm run
    between all ranks.

    Attributes:
        exit_suspended: While it is set, the watchdog does not end this process.
        cause_of_leaving: Goes with the goodbye. Only a peer that waits for this rank raises it.
    """

    def __init__(self, rank: int, names: Sequence[int] = WHOLE_JOB) -> None:
        self.rank, self.names, self.connections = rank, names, Connections()
        self.exit_suspended, self._closed = threading.Event(), threading.Event()
        self.cause_of_leaving: CollectiveError | None = None
        self._reading = threading.RLock()
        self._watchdog: threading.Thread | None = None

    def named(self, ranks: Iterable[int]) -> list[int]:
        """Return the global ranks of these members."""
        return [self.names[rank] for rank in ranks]

    def send(self, message: bytes, peers: Collection[int] = ()) -> None:
        with self._reading:
            self.connections.read_before_sending()
        self.connections.send(frame(MESSAGE, message), peers)

    def receive(self, deadline: Deadline, late: Collection[int] = ()) -> dict[int, bytes]:
        """Return every peer's next message. A timeout names `late`, or else the silent peers."""
        inboxes = self.connections.inbox
        with self._reading:
            while waiting := [peer for peer, inbox in inboxes.items() if not inbox]:
                self._require_open()
                self._raise_if_lost(waiting)
                deadline.check(self.named(late or waiting))
                self.connections.read(POLL_INTERVAL)
            return {peer: inbox.popleft() for peer, inbox in inboxes.items()}

    def gather(self, value: object, doing: str, timeout: float) -> list[Any]:
        """All-gather a JSON value through rank 0."""
        if self.rank == 0:
            received = self.receive(Deadline(timeout, doing))
            values = [value, *(json.loads(received[rank]) for rank in sorted(received))]
            self.send(message := json.dumps(values).encode())
        else:
            self.send(json.dumps(value).encode())
            message = self.receive(Deadline(timeout + REPORT_DELAY, doing))[0]
        return list(json.loads(message))

    def exchange(self, text: str, timeout: float, spin: float) -> list[str] | None:
        """Swap `text` with every peer, busy-waiting first. Return all the texts if they differ."""
        message = text.encode()
        with self._reading:
            self.connections.read_before_sending()
            self.connections.send(framed := frame(MESSAGE, message))
            if self.connections.expect(framed, message, spin):
                return None
            heard = self.receive(Deadline(timeout, f"in {text}"))
        if all(other == message for other in heard.values()):
            return None
        return [other.decode() for _, other in sorted((heard | {self.rank: message}).items())]

    def check(self, *, deaths: bool = True, goodbyes: bool = False, late: str = "") -> None:
        """Raise if a peer has failed or, if so asked, has died or left. Does not wait."""
        # If the lock is taken, another thread is checking.
        if not self._closed.is_set() and self._reading.acquire(blocking=False):
            try:
                self.connections.read(0)
                # A peer that gave up on this rank cannot know that it waits for a `late` one.
                if late and (heard := self.connections.failure) and is_timeout(heard):
                    raise restated(heard, f"{heard}\nThis rank was waiting for {late}.")
                if deaths or self.connections.failure is not None:
                    self._raise_if_lost(self._long_gone() if goodbyes else ())
            finally:
                self._reading.release()

    def cause_of_loss(self, lost: Collection[int]) -> CollectiveError | None:
        """Return the cause that one of them has given, for a transport that only saw it hang up."""
        deadline, peers = time.monotonic() + _EXIT_GRACE, self.connections
        with self._reading:
            if self._closed.is_set():
                return None
            peers.read(0)
            # A goodbye comes on another socket, or by way of rank 0.
            while not (cause := self._cause_among(lost)) and time.monotonic() < deadline:
                if not lost or peers.closed_at.keys() & lost:
                    break
                peers.read(POLL_INTERVAL / 4)
        return cause

    def run(self, call: Callable[[], T], timeout: float) -> T:
        """Make an uninterruptible call on a thread, and abandon it if a peer is lost or late.

        torch's store waits for ever if rank 0 is frozen. Gloo, as it starts, waits for a dead rank.
        """
        started, stopwatch = time.monotonic(), Stopwatch()
        thread, outcome = start_thread(call, "anyreduce-opening")
        try:
            thread.join(POLL_INTERVAL)
            while thread.is_alive():
                self._require_open()
                # A rank that has left without an error may have no part in this group.
                if cause := self._cause_among(self._long_gone()):
                    raise cause
                self.check()
                # Later than any wait inside the call, since those can name the rank.
                if stopwatch.read() > timeout + REPORT_DELAY + 1:
                    raise _opening_timed_out(timeout)
                thread.join(POLL_INTERVAL)
        except BaseException:
            # The call ends when a peer exits. If this Python is shutting down by then, it aborts.
            atexit.register(thread.join, _WAIT_FOR_RANK_0 if self.rank else _WAIT_FOR_PEERS)
            raise
        if isinstance(error := outcome.exception(), OSError | RuntimeError):
            self.raise_if_caused_by_peer(error, started, timeout)
        return outcome.result()

    def raise_if_caused_by_peer(self, error: Exception, started: float, timeout: float) -> None:
        """Raise if a lost rank explains `error`. To a library, it looks like any other fault."""
        if time.monotonic() - started >= timeout:
            if isinstance(error, CollectiveError):
                raise error
            raise _opening_timed_out(timeout) from error
        for _ in polling(_DETECTION_DELAY):
            self.check()

    def start_watchdog(self, *, deaths: bool) -> None:
        """From now on, end this process when `check` raises, even if it is stuck in NCCL."""

        def watch() -> None:
            try:
                while not self._closed.wait(POLL_INTERVAL):
                    self.check(deaths=deaths)
                return
            except CollectiveError as error:
                self.report(error)  # The other ranks hear only from rank 0.
                reason = str(error)
            exit_after_grace(reason, self.exit_suspended)

        self._watchdog = threading.Thread(target=watch, name="anyreduce-watchdog", daemon=True)
        self._watchdog.start()

    def report(self, error: BaseException) -> None:
        """Tell the peers the first cause, or they would blame this rank when it exits."""
        self.connections.send(failure_frame(describe_failure(self.names[self.rank], error)))

    def close(self) -> None:
        """Say goodbye. A thread that is waiting for a peer raises."""
        if self._closed.is_set():
            return
        self._closed.set()
        self.exit_suspended.set()
        if self._watchdog and self._watchdog.is_alive():
            self._watchdog.join()
        with self._reading:
            self.connections.close(self.cause_of_leaving)

    def _long_gone(self) -> list[int]:
        ended, now = list(self.connections.closed_at.items()), time.monotonic()
        return [peer for peer, when in ended if now - when > _DETECTION_DELAY]

    def _cause_among(self, peers: Collection[int]) -> CollectiveError | None:
        causes = (self.connections.said_goodbye.get(peer) for peer in sorted(peers))
        return copy.copy(self.connections.failure or next(filter(None, causes), None))

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise CollectiveError("This group was closed while a call was waiting in it.")

    def _raise_if_lost(self, waiting: Collection[int]) -> None:
        peers = self.connections
        if peers.failure is not None:
            raise copy.copy(peers.failure)  # Each raise has a traceback of its own.
        if not peers.closed_at:
            return
        dead, now = peers.closed_at.keys() - peers.said_goodbye.keys(), time.monotonic()
        if any(peer in waiting or now - peers.closed_at[peer] > _EXIT_GRACE for peer in dead):
            raise CollectiveError(
                f"Lost {name_ranks(self.named(dead))}: the process has died or was killed.\n"
                + LOOK_IN_ITS_OUTPUT
            )
        if left := peers.said_goodbye.keys() & waiting:
            if cause := self._cause_among(left):
                raise cause
            raise CollectiveError(
                f"Lost {name_ranks(self.named(left))}: it left the group while others still "
                "needed it.\n"
                "Look for an error in its own output, or for a step that only some ranks take."
            )


def _opening_timed_out(timeout: float) -> CollectiveError:
    return timeout_error(
        f"Gave up on opening a group after {timeout:g} s.\nSee what rank 0 is doing, since it "
        "keeps torch's store, and then the others. If one is only slow, give a longer timeout."
    )
