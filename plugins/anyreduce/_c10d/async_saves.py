"""Tracks the threads of torch.distributed.checkpoint's async_save(), for a close to wait for."""

import concurrent.futures
import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._backends.streams import on_this_threads_gpu
from anyreduce._log import log, summarize
from anyreduce._patch import replace
from anyreduce._rendezvous.deadline import POLL_INTERVAL

_PACKAGE = "torch.distributed.checkpoint"
# Where a save gets its thread. The first is for older torch.
_MODULES = ("state_dict_saver", "_async_thread_executor", "_async_process_executor")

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


def _patch(module: ModuleType) -> None:
    if hasattr(module, "ThreadPoolExecutor"):
        replace(module, "ThreadPoolExecutor", _Executor)


@functools.cache
def track_saves() -> None:
    for name in _MODULES:
        wrapt.register_post_import_hook(_patch, f"{_PACKAGE}.{name}")


def finish_saves() -> None:
    """Wait for all that are under way. Which group one will use is not known until it does."""
    for save in () if sys.is_finalizing() else _saves.copy():
        while not concurrent.futures.wait([save], POLL_INTERVAL).done:
            pass
        if error := save.exception():
            log.warning("anyreduce: an async_save() has failed, with %s", summarize(error))
