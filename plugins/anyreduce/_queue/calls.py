"""Collectives that return at once: a group's queue of them, and the thread that runs it."""

import collections
import concurrent.futures
import contextlib
import contextvars
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from anyreduce._errors import CollectiveError, timeout_error
from anyreduce._log import log, summarize
from anyreduce._process.timeouts import POLL_INTERVAL, Stopwatch
from anyreduce._queue.streams import SideStreams, StreamOrder
from anyreduce._queue.switch_interval import short_switch_interval
from anyreduce._rendezvous.deadline import Deadline, timeout_of_call

_places = itertools.count()  # Numbers the calls and callbacks of all groups, as they are made.
# While a callback runs: its queue and its place.
_callback = contextvars.ContextVar["tuple[CallQueue, int] | None"]("callback", default=None)
# While it is set, a collective fails its group, for this reason.
refusal = contextvars.ContextVar("refusal", default="")
_queues_with_gpu_calls: "weakref.WeakSet[CallQueue]" = weakref.WeakSet()


class Call:
    """An entry of a CallQueue.

    Attributes:
        outcome: Set when the host has done its part. A GPU's last copy may be yet to come.
        order: What orders that copy, and the rest, with other streams.
        starter: The thread that made the call.
    """

    def __init__(self, name: str, work: Callable[[], None], order: StreamOrder) -> None:
        self.name, self.order = name, order
        self.outcome = concurrent.futures.Future[None]()
        self.starter = threading.current_thread()
        self._work: Callable[[], None] | None = work
        self._context = contextvars.copy_context()  # It has the call's timeout.

    def when_done(self, callback: Callable[[], object]) -> None:
        once = [callback]  # A Future would keep it, and its tensors, after calling it.
        self.outcome.add_done_callback(lambda _: once.pop()())

    def run(self, fail: Callable[[BaseException], None], *, on_its_own_thread: bool) -> None:
        work, self._work = self._work, None  # Lets go of the tensors.
        assert work
        try:
            with self.order.running():
                self._context.run(work)
        except BaseException as error:
            fail(error)  # Its streams can fail too, and the other ranks would wait.
            self.outcome.set_exception(error)
            if not (on_its_own_thread or isinstance(error, Exception)):
                raise  # Ctrl-C is meant for this thread, whichever call it waits for.
        else:
            self.outcome.set_result(None)

    def error(self) -> BaseException | None:
        """Return what a waiter is to raise. The main thread has had Ctrl-C already."""
        error = self.outcome.exception()
        on_main_thread = threading.current_thread() is threading.main_thread()
        if error and on_main_thread and not isinstance(error, Exception):
            return CollectiveError(f"{self.name} was interrupted, by {summarize(error)}")
        return error


class Owner(Protocol):
    """What a queue needs of its Backend."""

    def fail(self, error: BaseException) -> None: ...

    def require_usable(self) -> None: ...


class CallQueue:
    """Runs a group's calls in the order of their making, on its own thread or on a waiter's.

    A callback is an entry too, and the collectives that it makes run at once. Ranks thus agree on
    the order, whether a callback was added before its call had ended or after.

    Attributes:
        last: The latest call, until a blocking one has waited for it.
    """

    def __init__(self, owner: Owner, lock: "threading.RLock") -> None:
        """Whoever holds `lock` may run the group's collectives."""
        self.last: Call | None = None
        self._owner, self._lock = owner, lock
        self._calls = collections.deque[Call]()
        self._side_streams = SideStreams()
        self._runner: int | None = None
        self._thread: threading.Thread | None = None
        self._starting, self._wanted = threading.RLock(), threading.Event()
        self._waiters: list[Call] = []
        self._closed = self._has_raised = False
        self._latest_place = -1

    def put(self, name: str, work: Callable[[], None], tensors: Sequence[Tensor]) -> Call:
        self._refuse(refusal.get())
        call = Call(name, work, StreamOrder(tensors, self._side_streams))
        with self._starting:
            self._owner.require_usable()
            self._append(call)
        if call.order.streams:
            _queues_with_gpu_calls.add(self)
        if self._thread is None:
            self._help_until(call)
        return call

    def put_callback(self, callback: Callable[[], object]) -> None:
        """Queue `callback`, which is to run even if the group has failed."""
        place = next(_places)

        def work() -> None:
            _callback.set((self, place))  # In the call's own context.
            callback()

        call = Call("a callback", work, StreamOrder((), self._side_streams))
        with self._starting:
            self._append(call)
        if self._closed:  # The thread may have ended.
            self._help_until(call)

    def in_a_callback(self) -> bool:
        """Whether this thread is running a callback, of any group."""
        return _callback.get() is not None or self._is_running_here()

    def admits_at_once(self) -> bool:
        """Give a blocking call its place, and return whether it can do without `turn`."""
        if _callback.get() or refusal.get():
            return False
        self._latest_place = next(_places)
        return self.last is None

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Run a blocking call in this block, after those that were made before it."""
        last = self.last
        self._refuse(refusal.get())
        self._require_no_later_call()
        self._drain(last)
        with self._lock:
            self._require_no_later_call()
            yield
            if _callback.get():  # The calls that are queued behind it know nothing of its stream.
                self._side_streams.follow_current_streams()

    def wait(self, call: Call, timeout: float | None = None) -> None:
        """Wait for the host's part of `call`, and have the current streams wait for the rest."""
        self._waiters.append(call)
        try:
            if not call.outcome.done():
                self._require_usable()
                if timeout is None or self._is_running_here():
                    self._help_until(call)
                else:
                    self._watch(call, timeout)
        finally:
            self._waiters.remove(call)
        call.order.precede_current_streams()
        if error := call.error():
            self._has_raised = True
            raise error

    def drain(self) -> None:
        """Wait for all calls so far, and their callbacks. Raise if the group has failed."""
        self._drain(self.last)

    def synchronize(self) -> None:
        """As `drain`, for a program that may have dealt with the group's failure already."""
        if not (self._has_raised or self._closed or self.in_a_callback()):
            self.drain()

    def runs_unattended(self) -> bool:
        """Whether a call is running while the program is at other work."""
        return self._runner is not None and not self._waiters

    def finish_own_calls(self) -> None:
        """Before a close, wait for the calls of this thread, or of one that has ended.

        The other ranks count on them. But where a wait is under way, the close is meant to end it.
        """
        if not (last := self.last) or self._waiters or sys.is_finalizing():
            return
        if last.starter is threading.current_thread() or not last.starter.is_alive():
            is_news = not self._has_raised
            try:
                self.drain()
            except Exception as error:
                if is_news:
                    log.warning("anyreduce: a call that nothing waited for has failed. %s", error)

    def close(self, timeout: float) -> None:
        """End the thread. The group is closed, so each call that is left fails at once."""
        with self._starting:
            self._closed = True
        self._wanted.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _append(self, call: Call) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="anyreduce-calls", daemon=True)
            # From Python 3.12, an exit handler can start none, and its call then blocks.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._thread = thread
        self._latest_place = next(_places)
        self._calls.append(call)
        self.last = call
        self._wanted.set()

    def _drain(self, last: Call | None) -> None:
        if last is None:
            return
        if not self._is_running_here():
            self._require_usable()
            self.wait(last)
            if self.last is last:
                self.last = None
            self._require_usable()
        self._side_streams.precede_current_streams()  # `last` may have used none of them.

    def _require_no_later_call(self) -> None:
        """Refuse a call from another group's callback, if later calls have overtaken it."""
        queue, place = _callback.get() or (self, 0)
        if queue is self:
            return
        if self._latest_place > place:
            self._refuse(
                "A callback of one group's Future calls another group, which the program has used "
                "since it added the callback. Ranks could make these calls in different orders.\n"
                "Wait for the callback first, or give it a group of its own from new_group()."
            )
        self._latest_place = place

    def _refuse(self, reason: str) -> None:
        if reason:
            self._owner.fail(error := CollectiveError(reason))
            raise error

    def _serve(self) -> None:
        while not self._closed or self._calls:
            self._wanted.wait()
            if not self._closed:
                self._wanted.clear()
            while self._calls:
                with self._lock, short_switch_interval():
                    if self._calls:
                        self._run(self._calls.popleft())

    def _run(self, call: Call) -> None:
        earlier, self._runner = self._runner, threading.get_ident()
        try:
            call.run(self._owner.fail, on_its_own_thread=threading.current_thread() is self._thread)
        finally:
            self._runner = earlier

    def _require_usable(self) -> None:
        try:
            self._owner.require_usable()
        except CollectiveError:
            self._has_raised = True
            raise

    def _is_running_here(self) -> bool:
        return self._runner == threading.get_ident()

    def _help_until(self, call: Call) -> None:
        """Run the calls here, if the thread is not at work on them.

        Each keeps its own time, so a later call that has a timeout of its own only watches.
        """
        outcome, deadline, timeout = call.outcome, None, timeout_of_call(math.inf)
        helps = timeout == math.inf or self._is_running_here() or self._thread is None
        try:
            while not outcome.done():
                if not (helps and self._run_next(outcome)):
                    deadline = deadline or Deadline(timeout, f"in {call.name}")
                    concurrent.futures.wait([outcome], POLL_INTERVAL)
                    deadline.check()
        except BaseException as error:
            self._has_raised = True
            self._owner.fail(error)
            raise

    def _run_next(self, outcome: "concurrent.futures.Future[None]") -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if runs := bool(self._calls) and not outcome.done():
                self._run(self._calls.popleft())
            return runs
        finally:
            self._lock.release()

    def _watch(self, call: Call, timeout: float) -> None:
        stopwatch = Stopwatch()
        while (left := timeout - stopwatch.read()) > 0:
            if concurrent.futures.wait([call.outcome], min(left, POLL_INTERVAL)).done:
                return
        raise timeout_error(
            f"wait() gave up on {call.name} after {timeout:g} s, since another rank is late.\n"
            "The call goes on. Wait again, or give a longer timeout."
        )


def finish_gpu_calls() -> None:
    """Wait for the calls of each group that uses a GPU."""
    for queue in list(_queues_with_gpu_calls):
        queue.synchronize()
