"""Collectives that return at once: a group's queue of them, and the thread that runs it."""

import collections
import concurrent.futures
import contextvars
import math
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from anyreduce._backends.gil import short_switch_interval
from anyreduce._backends.streams import SideStreams, StreamOrder
from anyreduce._errors import CollectiveError
from anyreduce._log import log, summarize
from anyreduce._rendezvous.deadline import POLL_INTERVAL, Deadline, Stopwatch


class Owner(Protocol):
    """What a queue needs of its Backend."""

    def fail(self, error: BaseException) -> None: ...

    def require_usable(self) -> None: ...


class Call:
    """One collective in a queue.

    Attributes:
        outcome: Set when the host has done its part. A GPU's last copy may be yet to come.
        order: What orders that copy, and the rest, with other streams.
        starter: The thread that made the call.
    """

    def __init__(self, name: str, work: Callable[[], None], order: StreamOrder) -> None:
        self.name, self.order = name, order
        self.outcome = concurrent.futures.Future[None]()
        self.starter = threading.get_ident()
        self._work: Callable[[], None] | None = work
        self._context = contextvars.copy_context()  # It has the call's timeout.

    def when_done(self, callback: Callable[[], object]) -> None:
        once = [callback]  # A Future would keep it, and its tensors, after calling it.
        self.outcome.add_done_callback(lambda _: once.pop()())

    def run(self, *, on_its_own_thread: bool) -> None:
        work, self._work = self._work, None  # Lets go of the tensors.
        assert work
        try:
            with self.order.running():
                self._context.run(work)
        except BaseException as error:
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


class CallQueue:
    """Runs a group's calls in the order of their making, on its own thread or on a waiter's.

    A call's callbacks run before the next call, and so do the collectives that they make. Ranks
    thus agree on the order, whether a callback was added before its call had ended or after.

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

    def put(self, name: str, work: Callable[[], None], tensors: Sequence[Tensor]) -> Call:
        call = Call(name, work, StreamOrder(tensors, self._side_streams))
        if self._in_a_callback():
            self._run(call)
            return call
        with self._starting:
            self._owner.require_usable()
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="anyreduce-calls", daemon=True)
                thread.start()
                self._thread = thread
            self._calls.append(call)
            self.last = call
        self._wanted.set()
        return call

    def wait(self, call: Call, timeout: float | None = None) -> None:
        """Wait for the host's part of `call`, and have the current streams wait for the rest."""
        self._waiters.append(call)
        try:
            if not call.outcome.done():
                self._require_usable()
                if timeout is None or self._in_a_callback():
                    self._help_until(call.outcome)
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
        if (call := self.last) is None or self._in_a_callback():
            return
        self._require_usable()
        self.wait(call)
        while not self._lock.acquire(timeout=POLL_INTERVAL):
            pass
        self._lock.release()
        if self.last is call:
            self.last = None
        self._require_usable()

    def runs_unattended(self) -> bool:
        """Whether a call is running while the program is at other work."""
        return self._runner is not None and not self._waiters

    def finish_own_calls(self) -> None:
        """Before a close, wait for what this thread has started: the other ranks count on it.

        Where a wait is under way, the close is meant to end it.
        """
        if self.last and self.last.starter == threading.get_ident() and not self._waiters:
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
            call.run(on_its_own_thread=threading.current_thread() is self._thread)
        finally:
            self._runner = earlier

    def _require_usable(self) -> None:
        try:
            self._owner.require_usable()
        except CollectiveError:
            self._has_raised = True
            raise

    def _in_a_callback(self) -> bool:
        return self._runner == threading.get_ident()

    def _help_until(self, outcome: "concurrent.futures.Future[None]") -> None:
        """Run the calls here, if the thread is not at work on them."""
        deadline = None
        try:
            while not outcome.done():
                if not self._run_next(outcome):
                    deadline = deadline or Deadline(math.inf, "")  # The call keeps its own time.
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
        raise CollectiveError(
            f"wait() gave up on {call.name} after {timeout:g} s, since another rank is late.\n"
            "The call goes on. Wait again, or give a longer timeout."
        )
