"""Answers True to libraries that check for NCCL or torch.distributed before they ask for it.

A wrong True can break code that would have coped with False, so the answer depends on the caller.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import FrameType, ModuleType

from anyreduce._intercept.callers import describe_caller
from anyreduce._log import announce
from anyreduce._patch import replace

# These go on to use what is really built in, or report on it.
_NEED_THE_TRUTH = ("torch", "anyreduce", "anyreduce_rllib", "anyreduce_lightning")
_SAMPLER = "torch.utils.data.distributed"  # It asks only for the rank and the size.


def answer_callers(dist: ModuleType) -> None:
    """Patch the package alone. distributed_c10d keeps the functions that it calls itself."""
    if not dist.is_available():
        replace(dist, "is_available", _true_if(_insists, dist.is_available))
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
    caller = describe_caller(frame, function)
    if not caller.insists and (caller.falls_back_to_gloo or caller.uses_nccl_api):
        return False
    if not importlib.import_module("anyreduce._devices.discovery").count_gpus():
        return False
    _announce_nccl()
    return True


def _insists(frame: FrameType, function: str) -> bool:
    """Others would go on to import submodules of torch.distributed, which stay missing."""
    return not _needs_the_truth(frame) and describe_caller(frame, function).insists


def _true_if(
    condition: Callable[[FrameType, str], bool], stock: Callable[[], bool]
) -> Callable[[], bool]:
    return functools.wraps(stock)(lambda: condition(sys._getframe(1), stock.__name__))


def _needs_the_truth(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _NEED_THE_TRUTH and module != _SAMPLER


@functools.cache
def _announce_nccl() -> None:
    if os.environ.get("RANK", "0") == "0":
        announce('anyreduce: NCCL is reported as available, since "nccl" is served without it')
