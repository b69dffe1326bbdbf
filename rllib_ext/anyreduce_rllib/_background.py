"""Keeps learners in step that train on a background thread, as IMPALA's and APPO's do.

Each learner's thread takes batches from its own queue at its own pace, while the main thread serves
the driver. So the threads wait for each other before each update. A main thread never waits long on
that, since the driver may need it to get the other learners their batches.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from anyreduce import AnyReduceError
from anyreduce._adapter import POLL_INTERVAL, Backend, call_timeout, gather_objects

_LATE_AFTER = 1.0


class BackgroundUpdates:
    """The updates on one learner's thread.

    Attributes:
        updating: Held during an update, and not while the thread waits for the other learners.
    """

    def __init__(
        self, backend: Backend, one_update: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.progress = _Progress(gives_up=lambda: self._peers_are_late() or self._thread_died())
        self._backend, self._one_update = backend, one_update
        self._turn, self.updating = threading.Lock(), threading.Lock()
        self._pausing = False
        self._thread: threading.Thread | None = None
        self._waiting_since: float | None = None
        self._failure: Exception | None = None

    def run(self, update: Callable[..., object], /, **arguments: Any) -> None:
        """Make one update, on the thread. It never raises: an unread queue would block for ever."""
        self._thread = threading.current_thread()
        if self._pausing or self._failure:
            return
        with self._turn:
            try:
                timesteps = self._gather_timesteps(arguments["timesteps"] or {})
                if None not in timesteps:
                    # Schedules and target networks go by the timesteps.
                    with self.updating, self._one_update():
                        update(**{**arguments, "timesteps": timesteps[0]})
            except Exception as error:
                self._failure = error

    def submit(self, enqueue: Callable[[], Any]) -> Any:
        """Queue a batch, on the main thread. A learner that is ahead of the others drops it."""
        while self._waiting_since is not None and not self._peers_are_late():
            time.sleep(POLL_INTERVAL / 100)
        self._raise_any_failure()
        result = {} if self._peers_are_late() else enqueue()
        self._raise_any_failure()
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold every learner between the same two updates. Batches are dropped meanwhile."""
        if self._pausing or threading.current_thread() is self._thread:
            yield
            return
        self._pausing = True
        try:
            with self._turn:
                while any(other is not None for other in gather_objects(self._backend, None)):
                    pass  # Another learner's thread came, and its main thread has yet to.
                yield
        finally:
            self._pausing = False

    def stop(self) -> None:
        """Drop batches until `restart`. A thread that waits in a closed group has left by then."""
        self._pausing = True
        with self._turn:
            pass

    def restart(self, backend: Backend) -> None:
        with self._turn:
            self._backend, self._failure, self._pausing = backend, None, False

    def _gather_timesteps(self, timesteps: object) -> list[Any]:
        """Gather each learner's timesteps, or None from one that is pausing."""
        self._waiting_since = time.monotonic()
        try:
            # The user may be between calls of train().
            with call_timeout(math.inf):
                return gather_objects(self._backend, timesteps)
        finally:
            self._waiting_since = None

    def _raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure
        if self._thread_died():
            raise AnyReduceError(
                "The thread that trains this learner has died between two updates.\n"
                "Look for the cause in the learner's own output."
            )

    def _thread_died(self) -> bool:
        return self._thread is not None and not self._thread.is_alive()

    def _peers_are_late(self) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() - since > _LATE_AFTER


class _Progress(threading.Event):
    def __init__(self, gives_up: Callable[[], bool]) -> None:
        super().__init__()
        self._gives_up = gives_up

    def wait(self, timeout: float | None = None) -> bool:
        while timeout is None and not super().wait(POLL_INTERVAL) and not self._gives_up():
            pass
        return super().wait(timeout or 0)
