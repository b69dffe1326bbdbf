"""Keeps learners in step that train on a background thread, as IMPALA's and APPO's do.

Each learner's thread takes batches from its own queue at its own pace, while the main thread serves
the driver. So the threads wait for each other before each update. A main thread never waits long on
that, since the driver may need it to get the other learners their batches.
"""

import contextlib
import functools
import math
import threading
import time
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import Queue
from typing import Any

import torch

from anyreduce import AnyReduceError
from anyreduce._adapter import POLL_INTERVAL, Backend, call_timeout, gather_objects, replace
from anyreduce_rllib._compat import THREAD_REPORTS
from anyreduce_rllib._settings import CALLER_OPTED_IN

_LATE_AFTER = 1.0
# A thread that has had no batch for this long has none left. Not every Ray's queue can say so.
_IDLE_AFTER = 0.1


class TorchWithoutGroup:
    """torch as impala_learner.py sees it. For our Learners, it has no process group.

    That keeps build() and the thread off torch.distributed, which may be missing. Where it is
    there, the thread of Ray 2.54 to 2.60 calls barrier() after each few batches. It counts those
    that we drop, so its barrier would meet another learner's other collective.
    """

    def __getattr__(self, name: str) -> Any:
        if name == "distributed" and CALLER_OPTED_IN.get():
            return types.SimpleNamespace(is_initialized=lambda: False)
        return getattr(torch, name)


class BackgroundUpdates:
    """Takes over the updates on one learner's thread.

    Attributes:
        updating: Held during an update, and not while the thread waits for the other learners.
    """

    def __init__(
        self, learner: Any, backend: Backend, one_update: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._learner, self._backend, self._one_update = learner, backend, one_update
        self._queue = learner._learner_thread_in_queue  # Its type varies with the release.
        self._turn, self.updating = threading.Condition(), threading.RLock()
        self._is_paused = self._awaits_pause = self._is_stopped = False
        self._thread: threading.Thread | None = None
        self._waiting_since: float | None = None
        self._idle_since = self._submitted_at = -math.inf
        self._failure: Exception | None = None
        thread = learner._learner_thread
        replace(thread, "_update_method", functools.partial(self._run, thread._update_method))
        if THREAD_REPORTS:
            replace(learner, "_agg_event", _Progress(gives_up=self._is_held_up))
            replace(learner, "_rank", backend.rank)

    def _run(self, update: Callable[..., object], /, **arguments: Any) -> None:
        """Make one update, on the thread. It never raises: an unread queue would block for ever."""
        CALLER_OPTED_IN.set(True)  # For the rest of the thread's life.
        self._thread, self._idle_since = threading.current_thread(), math.inf
        with self._turn:
            try:
                while not (self._is_stopped or self._failure):
                    timesteps = self._gather_timesteps(arguments["timesteps"] or {})
                    if None not in timesteps:
                        # Schedules and target networks go by the timesteps.
                        with self.updating, self._one_update():
                            update(**{**arguments, "timesteps": timesteps[0]})
                        break
                    self._awaits_pause = True  # Another learner has paused. Keep the batch.
                    self._turn.wait_for(lambda: not self._awaits_pause)
            except Exception as error:
                self._failure = error
        self._idle_since = time.monotonic()

    def submit(self, enqueue: Callable[[], Any]) -> Any:
        """Queue a batch, on the main thread."""
        self._raise_any_failure()
        while isinstance(self._queue, Queue) and self._queue.full():
            if self._is_held_up():  # The driver's limit on calls in flight bounds this.
                self._queue.maxsize += 1
            time.sleep(POLL_INTERVAL / 100)
        result = enqueue()
        self._submitted_at = time.monotonic()
        self._raise_any_failure()
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Train on what has been queued, and then hold every learner before the same update."""
        # Under these locks, the thread reads the modules and metrics after each update.
        modules = self._learner._model_io_lock if THREAD_REPORTS else contextlib.nullcontext()
        metrics = self._learner.metrics._threading_lock
        if self._is_paused or self._is_stopped or threading.current_thread() is self._thread:
            with modules, metrics:
                yield
            return
        while not (self._awaits_pause or self._is_idle()):
            time.sleep(POLL_INTERVAL / 100)
        with self._turn:
            self._is_paused = True
            try:
                while any(other is not None for other in gather_objects(self._backend, None)):
                    pass  # Another learner's thread came, and its main thread has yet to.
                with modules, metrics:
                    yield
            finally:
                self._is_paused = self._awaits_pause = False
                self._turn.notify()

    def stop(self) -> None:
        """Drop batches until `restart`. A thread that waits in a closed group has left by then."""
        self._is_stopped = True
        with self._turn:
            self._awaits_pause = False
            self._turn.notify()

    def restart(self, backend: Backend) -> None:
        with self._turn:
            self._backend, self._failure, self._is_stopped = backend, None, False

    def _gather_timesteps(self, timesteps: object) -> list[Any]:
        """Gather each learner's timesteps, or None from one that is pausing."""
        # The user may be between calls of train().
        with replace(self, "_waiting_since", time.monotonic()), call_timeout(math.inf):
            return gather_objects(self._backend, timesteps)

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

    def _is_idle(self) -> bool:
        return time.monotonic() - max(self._idle_since, self._submitted_at) > _IDLE_AFTER

    def _is_held_up(self) -> bool:
        """Whether the thread may not get any further, however long the main thread waits."""
        since = self._waiting_since
        is_late = since is not None and time.monotonic() - since > _LATE_AFTER
        return is_late or self._awaits_pause or self._thread_died()


class _Progress(threading.Event):
    def __init__(self, gives_up: Callable[[], bool]) -> None:
        super().__init__()
        self._gives_up = gives_up

    def wait(self, timeout: float | None = None) -> bool:
        while timeout is None and not super().wait(POLL_INTERVAL) and not self._gives_up():
            pass
        return super().wait(timeout or 0)
