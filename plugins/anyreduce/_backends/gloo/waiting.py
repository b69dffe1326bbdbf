"""Waits for Gloo in short turns, so that a timeout, Ctrl-C or close() can end the wait."""

import concurrent.futures
import contextlib
import ctypes
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anyreduce._backends.library import HOST, empty
from anyreduce._rendezvous.deadline import POLL_INTERVAL
from anyreduce._rendezvous.monitor import start_thread

BARRIER_TAG, _UNANSWERED_TAG, CLOSING_TAG = 2**31 - 2, 2**31 - 3, 2**31 - 4
# Gloo's own limit must never end a wait, since its clock runs on while the job is paused.
SPARE_TIME = timedelta(days=7)
_TURN = timedelta(seconds=POLL_INTERVAL)


class OnAThread:
    """A send or a receive that can be waited for in turns. Gloo fails one at its first timeout."""

    def __init__(self, work: "dist.Work") -> None:
        _, self.outcome = start_thread(lambda: work.wait(SPARE_TIME), "anyreduce-transfer")

    def is_completed(self) -> bool:
        return self.outcome.done()

    def wait(self, timeout: timedelta = _TURN) -> None:
        if concurrent.futures.wait([self.outcome], timeout.total_seconds()).done:
            self.outcome.result()


def wait_for(gloo: Any, work: "dist.Work | OnAThread", check: Callable[[], None]) -> None:
    """Wait for `work`. If `check` raises between two turns, give it up."""
    try:
        while not _ends_in_a_turn(work):
            check()
    finally:
        if not work.is_completed():
            disconnect(gloo)
            if not _ends_in_a_turn(work):  # To free the group would be to wait for it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
    work.wait()


def disconnect(gloo: Any) -> None:
    """End all that is under way. Gloo has no abort, but a timeout closes its TCP connections."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            unanswered = gloo.recv([empty([1], torch.uint8, HOST)], peer, _UNANSWERED_TAG)
            unanswered.wait(timedelta(milliseconds=1))


def _ends_in_a_turn(work: "dist.Work | OnAThread") -> bool:
    with contextlib.suppress(RuntimeError):
        work.wait(_TURN)
    return work.is_completed()
