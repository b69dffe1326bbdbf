"""Shows where the time goes: in torch.profiler's traces, and for `anyreduce run --stats`."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from anyreduce._devices.placement import facts_of
from anyreduce._process.job import STATS_VARIABLE, RankStats, save_record
from anyreduce._queue.streams import gpus_of
from anyreduce._torch.private import is_profiling

_SAVE_INTERVAL = 1.0  # A rank may be killed, as Ray's are at the end.


def span(description: str) -> contextlib.AbstractContextManager[object]:
    """Show the block in a trace, by the first word of `description`."""
    return _record(description) if is_profiling() else contextlib.nullcontext()


def span_until_done(
    description: str, when_done: Callable[[Callable[[], object]], None] | None
) -> None:
    """Show a background call, whose thread the profiler does not see.

    Without `when_done`, only its start is shown, for a call that could outlast the profiler.
    """
    with _record(description) as record:
        if when_done:
            done = torch.futures.Future[None]()
            record._call_end_callbacks_on_future(done)
            when_done(lambda: done.set_result(None))


def _record(description: str) -> record_function:
    return record_function(f"anyreduce:{description.partition(' ')[0]}")


class Timesheet:
    """Adds up the collectives of one rank, over all of its groups."""

    def __init__(self, rank: int, folder: str) -> None:
        self._stats, self._folder = RankStats(rank), folder
        self._lock = threading.RLock()
        self._began = self._saved = 0.0

    def wait_for_gpus(self, tensors: Sequence[Tensor]) -> None:
        """Wait for the work that makes `tensors`, which counts as no part of the call."""
        for gpu in gpus_of(tensors):
            torch.cuda.current_stream(gpu).record_event().synchronize()
            if self._stats.device == "cpu":
                facts = facts_of(gpu)
                self._stats.device = f"GPU {facts.physical_gpu}, {facts.gpu_name}"

    def enter(self, seconds: float, waiting: float) -> None:
        """Enter a call that has just ended, and the part of it before all ranks were there."""
        with self._lock:
            stats, now = self._stats, time.perf_counter()
            self._began = self._began or now - seconds
            stats.calls += 1
            stats.elapsed = now - self._began
            stats.transferring += seconds - waiting
            stats.waiting += waiting
            if now - self._saved > _SAVE_INTERVAL:
                self.save()

    def save(self) -> None:
        with self._lock:
            self._saved = time.perf_counter()
            if self._stats.calls:
                save_record(self._folder, self._stats.rank, self._stats)


@functools.cache
def timesheet_for(rank: int) -> Timesheet | None:
    """Return this process's timesheet, if its launcher has asked for one."""
    folder = os.environ.get(STATS_VARIABLE)
    return Timesheet(rank, folder) if folder else None
