"""Answers True to libraries that check for NCCL or torch.distributed before they ask for it.

A wrong True can break code that would have coped with False, so the answer depends on the caller.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType

from anyreduce._intercept.callers import is_ours_or_torchs, module_of, statement_in
from anyreduce._log import announce
from anyreduce._patch import replace

_SAMPLER = "torch.utils.data.distributed"  # It asks only for the rank and the size.


def answer_callers(dist: ModuleType) -> None:
    """Patch the package alone. distributed_c10d keeps the functions that it calls itself."""
    if not dist.is_available():
        replace(dist, "is_available", _true_if(_needs_distributed, dist.is_available))
    elif not dist.is_nccl_available():
        replace(dist, "is_nccl_available", _true_if(can_serve_nccl, dist.is_nccl_available))
        stock = dist.is_backend_available

        @functools.wraps(stock)
        def is_backend_available(backend: str) -> bool:
            asks_for_nccl = backend.lower() == "nccl"
            served = asks_for_nccl and can_serve_nccl(sys._getframe(1), "is_backend_available")
            return served or bool(stock(backend))

        replace(dist, "is_backend_available", is_backend_available)


def can_serve_nccl(frame: FrameType, function: str) -> bool:
    """Whether to tell the code in `frame`, which has called `function`, that NCCL is there."""
    if _needs_the_truth(frame):
        return False
    statement = statement_in(frame, function)
    if not statement.insists and (statement.chooses_gloo or statement.file_uses_nccl_api):
        return False
    if not importlib.import_module("anyreduce._devices.discovery").count_gpus():
        return False
    _announce_nccl()
    return True


def _needs_distributed(frame: FrameType, function: str) -> bool:
    """Any other caller has a path for one process, which needs no stand-in."""
    if _needs_the_truth(frame):
        return False
    statement = statement_in(frame, function)
    if "init_process_group" in statement.names and os.environ.get("WORLD_SIZE", "1") != "1":
        return True  # That call refuses. Without it, each rank would train alone.
    # Lightning imports these only if they are available, and then uses them regardless.
    return statement.insists or statement.names >= {"ReduceOp", "ProcessGroup"}


def _true_if(
    condition: Callable[[FrameType, str], bool], stock: Callable[[], bool]
) -> Callable[[], bool]:
    return functools.wraps(stock)(lambda: condition(sys._getframe(1), stock.__name__))


def _needs_the_truth(frame: FrameType) -> bool:
    return is_ours_or_torchs(frame) and module_of(frame) != _SAMPLER


@functools.cache
def _announce_nccl() -> None:
    if os.environ.get("RANK", "0") == "0":
        announce('anyreduce: NCCL is reported as available, since "nccl" is served without it')
