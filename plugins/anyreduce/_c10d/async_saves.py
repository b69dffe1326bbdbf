"""Tracks the threads of torch.distributed.checkpoint's async_save(), for a close to wait for."""

import concurrent.futures
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

from anyreduce._backends.interface import Backend
from anyreduce._log import log, summarize
from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._queue.streams import on_this_threads_gpu
from anyreduce._table import install_on_import
from anyreduce._torch.table import ANY_GROUP

_saves: set[Future[Any]] = set()


class _Executor(ThreadPoolExecutor):
    def submit(self, write: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        gpu = on_this_threads_gpu()  # torch's writer synchronizes the current one.

        def run() -> Any:
            with gpu:
                return write(*args, **kwargs)

        _saves.add(save := super().submit(run))
        save.add_done_callback(_saves.discard)
        return save


@functools.cache
def track_saves() -> None:
    install_on_import(ANY_GROUP, {"ThreadPoolExecutor": lambda _, *a, **k: _Executor(*a, **k)})


def is_for_a_checkpoint(frame: FrameType | None) -> bool:
    """Whether torch.distributed.checkpoint is calling, to coordinate a save or a load."""
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.utils":
        frame = frame.f_back
    return frame is not None


def finish_saves(backend: Backend) -> None:
    """Before a clean close, wait for all. Which group one will use is not known until it does."""
    for save in _saves.copy() if backend.closes_cleanly() and not sys.is_finalizing() else ():
        while not concurrent.futures.wait([save], POLL_INTERVAL).done:
            pass
        if error := save.exception():
            log.warning("anyreduce: an async_save() has failed, with %s", summarize(error))
