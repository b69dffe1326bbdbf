"""One collective, or one callback, that waits in a group's queue."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable

from anyreduce._backends.streams import StreamOrder
from anyreduce._errors import CollectiveError
from anyreduce._log import summarize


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
