"""How a backend runs a call: in its turn, compared with the other ranks', and until a failure."""

import contextlib
import contextvars
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from typing_extensions import Self

from anyreduce._backends.failures import describe_location, disagreement
from anyreduce._errors import CollectiveError, restated
from anyreduce._log import log, summarize
from anyreduce._patch import setting
from anyreduce._queue.calls import Call, CallQueue
from anyreduce._queue.streams import refuse_capture, tensors_in
from anyreduce._queue.timing import Timesheet, span
from anyreduce._rendezvous.config import WHOLE_JOB
from anyreduce._rendezvous.deadline import timeout_of_call
from anyreduce._rendezvous.monitor import PeerMonitor, describe_failure
from anyreduce._torch.private import InferenceMode, is_profiling

# For another thread to leave its collective, once the group has been closed.
_INTERRUPT_TIMEOUT = 2.0


class Transfer(NamedTuple):
    """A send or receive. `wait` returns the rank at the other end."""

    done: Callable[[], bool]
    wait: Callable[[], int]


class _UnwaitedSends(dict["Future[Any]", Callable[[], int]]):
    """The sends that have not ended well, and for which nothing has begun to wait."""

    def add(self, sent: "Future[Any]", wait: Callable[[], int]) -> Transfer:
        def take_over() -> int:
            self.pop(sent, None)
            return wait()

        self[sent] = wait
        sent.add_done_callback(lambda _: sent.exception() or self.pop(sent, None))
        return Transfer(sent.done, take_over)

    def finish(self) -> None:
        try:
            for wait in self.copy().values():
                wait()
        except Exception as error:
            log.warning("anyreduce: a send that nothing waited for has failed. %s", error)


class _Collective(NamedTuple):
    """A call whose arguments have been checked."""

    description: str
    function: Callable[..., None]
    arguments: tuple[object, ...]


_gathered = contextvars.ContextVar[list[_Collective] | None]("gathered", default=None)


class Execution:
    """The state of a Backend, and all that it does around a collective, whichever that is.

    Attributes:
        names: The global rank of each member, by which errors call it.
        at_exit: Whether it is being closed because the program ends.
        timeout: How long a call waits for another rank, unless it has a timeout of its own.
        subgroups: Those that torch.distributed has made from this group.
        seconds: The time spent in collectives so far, waiting for other ranks included.
        monitor: The rendezvous' monitor if that was kept open, and otherwise one with no peers.
        queue: The calls that `start` has made, which any blocking call first waits for.
        timesheet: Where the time of each call is entered, under `anyreduce run --stats`.
        chunk_bytes: The most that it moves at a time, if it moves tensors in chunks.
    """

    is_default_group: ClassVar[bool] = False  # Whether it calls init_process_group() itself.

    def __init__(
        self, rank: int, world_size: int, timeout: float, names: Sequence[int] = WHOLE_JOB
    ) -> None:
        self.rank, self.world_size, self.names = rank, world_size, names
        self.closed = self.at_exit = False
        self.timeout, self.seconds = timeout, 0.0
        self.subgroups: weakref.WeakSet[Self] = weakref.WeakSet()
        self.monitor = PeerMonitor(rank, names)
        self._unwaited_sends = _UnwaitedSends()
        self._monitors_calls = False
        self._lock = threading.RLock()
        self.queue = CallQueue(self, self._lock)
        self.timesheet: Timesheet | None = None
        self.chunk_bytes = 1 << 20
        self._failure: CollectiveError | None = None
        self._pid = os.getpid()

    def start(self, make_calls: Callable[[], object]) -> Call:
        """Queue the collectives that `make_calls` makes of this group, and return at once.

        Their arguments are checked here, so a bad one leaves the group usable.
        """
        with setting(_gathered, collectives := list[_Collective]()):
            make_calls()

        def work() -> None:
            for collective in collectives:
                self._execute(*collective)

        tensors = tensors_in([collective.arguments for collective in collectives])
        name = ", ".join(collective.description for collective in collectives)
        if self.queue.last is None and self._lock.acquire(blocking=False):
            try:
                self._leave_callers_streams()
            finally:
                self._lock.release()
        return self.queue.put(name, work, tensors)

    def monitor_calls(self) -> None:
        """Compare each later call over the monitor first, and report a failure there.

        NCCL and Gloo cannot tell that a rank has raised, and NCCL not even that it has died.
        """
        self._monitors_calls = True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Fail the group for good if the block raises, since the ranks are then out of step."""
        self.require_usable()
        try:
            yield
        except BaseException as error:
            self._raise(error)

    def fail(self, error: BaseException) -> None:
        """Mark the group as failed, and tell the other ranks why."""
        if self._failure is None and not self.closed and os.getpid() == self._pid:
            is_ours = isinstance(error, CollectiveError)
            self._failure = restated(error, str(error) if is_ours else summarize(error))
            self._report(error)
            if self._monitors_calls:
                self.monitor.report(error)

    def require_usable(self) -> None:
        if failure := self._failure:
            raise restated(failure, f"This group failed earlier, and stays failed. {failure}")
        if self.closed:
            raise CollectiveError("This group is closed. Open another with anyreduce.init().")
        if os.getpid() != self._pid:
            raise CollectiveError("A forked child cannot use its parent's group.")

    def family(self) -> list[Self]:
        """Return this group, its subgroups, and theirs."""
        return [self, *(each for subgroup in self.subgroups for each in subgroup.family())]

    def explain_leaving(self, cause: BaseException) -> None:
        """Have the ranks that wait for this one raise `cause`, once it has closed the group."""
        for backend in self.family():
            backend.monitor.cause_of_leaving = describe_failure(self.names[self.rank], cause)

    def closes_cleanly(self) -> bool:
        """Whether a close now is to finish what is under way: no exception is making it."""
        return not self.monitor.cause_of_leaving and self._is_ours_to_close()

    def close(self) -> None:
        try:
            if self.closes_cleanly():
                family = [each for each in self.family() if not each.closed]
                for backend in family:
                    backend.queue.finish_own_calls()
                if senders := [
                    each for each in family if each._unwaited_sends and not each._failure
                ]:
                    for backend in family:
                        backend._announce_closing()
                    for backend in senders:
                        backend._unwaited_sends.finish()
        finally:
            self.abort()

    def abort(self) -> None:
        """Close the group, without waiting for the calls that are under way."""
        if not self._is_ours_to_close():
            return
        self.closed = True
        if not (idle := self._lock.acquire(blocking=False)):
            self._interrupt()
            idle = self._lock.acquire(timeout=_INTERRUPT_TIMEOUT)
        if idle:
            self._lock.release()
        self.queue.close(_INTERRUPT_TIMEOUT if idle else 0)
        self._close()
        if self.timesheet:
            self.timesheet.save()

    def _compare_calls(self, description: str) -> None:
        """Called first in each collective, to check that all ranks give the same description."""

    def _first_wait(self) -> float:
        """Return how long the last collective waited, after `_compare_calls`, for ranks to come."""
        return 0.0

    def _leave_callers_streams(self) -> None:
        """Called before a background call, which must not wait for the caller's later work."""

    def _announce_closing(self) -> None:
        """Called before a close waits for sends, so that no peer waits for more than those."""
        self.monitor.close()

    def _report(self, error: BaseException) -> None:
        """Called once, when the group fails, to tell the other ranks."""

    def _interrupt(self) -> None:
        """Called when the group is closed while another thread waits in it, to end that wait."""
        self.monitor.close()

    def _close(self) -> None:
        """Called once, to free what the backend holds."""

    def _run(self, description: str, function: Callable[..., None], *arguments: object) -> None:
        # One rank needs no host, and NCCL can be captured.
        if self.world_size > 1 and not self.is_default_group and torch.cuda.is_initialized():
            refuse_capture(tensors_in(arguments))
        if (gathered := _gathered.get()) is not None:
            gathered.append(_Collective(description, function, arguments))
        elif self.queue.admits_at_once() and not is_profiling():
            self._execute(description, function, arguments)
        else:
            with span(description), self.queue.turn():
                self._execute(description, function, arguments)

    def _execute(
        self, description: str, function: Callable[..., None], arguments: tuple[object, ...]
    ) -> None:
        # Inference mode may write to any tensor: parameters, and those made in inference mode.
        with self._lock, InferenceMode(True):
            self.require_usable()
            try:  # As in guarded(), which would add a tenth to a small collective.
                if timesheet := self.timesheet:
                    timesheet.wait_for_gpus(tensors_in(arguments))
                started = time.perf_counter()
                if self._monitors_calls:
                    self._compare_over_monitor(description)
                else:
                    self._compare_calls(description)
                compared = time.perf_counter()
                function(*arguments)
                self.seconds += (seconds := time.perf_counter() - started)
            except BaseException as error:
                self._raise(error)
            if timesheet:
                timesheet.enter(seconds, waiting=compared - started + self._first_wait())

    def _raise(self, error: BaseException) -> NoReturn:
        if self.closed and isinstance(error, Exception):
            raise CollectiveError(
                "This group was closed while a call was waiting in it.\n"
                "Let other threads finish their collectives before the group is closed."
            ) from error
        self.fail(error)
        raise error

    def _is_ours_to_close(self) -> bool:
        # A forked child runs its parent's exit handlers, and must not end its parent's group.
        return not self.closed and os.getpid() == self._pid

    def _compare_over_monitor(self, description: str) -> None:
        def gather(text: str) -> list[str]:
            return self.monitor.gather(text, f"in {description}", timeout_of_call(self.timeout))

        if len(set(descriptions := gather(description))) > 1:
            raise disagreement(self.names, descriptions, gather(describe_location()))
