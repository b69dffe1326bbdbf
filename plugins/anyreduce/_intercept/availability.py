"""Answers True to libraries that check for NCCL or torch.distributed before they ask for it.

A wrong True can break code that would have coped with False, so the answer depends on the caller.
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType

from anyreduce._backends.failures import is_installed
from anyreduce._intercept.callers import (
    is_being_imported,
    is_ours_or_torchs,
    module_of,
    statement_in,
)
from anyreduce._log import note_once, print_to_stderr
from anyreduce._options import switch_from_environment
from anyreduce._patch import replace

_SAMPLER = "torch.utils.data.distributed"  # It asks only for the rank and the size.
_VARIABLE = "ANYREDUCE_DISTRIBUTED"

_told_false: set[str] = set()  # The files that have heard that there is no torch.distributed.


def answer_callers(dist: ModuleType) -> None:
    """Patch the package alone. distributed_c10d keeps the functions that it calls itself."""
    if not dist.is_available():
        replace(dist, "is_available", _true_if(_answer_for_distributed, dist.is_available))
    elif not dist.is_nccl_available():
        replace(dist, "is_nccl_available", _true_if(can_serve_nccl, dist.is_nccl_available))
        stock = dist.is_backend_available

        @functools.wraps(stock)
        def is_backend_available(backend: str) -> bool:
            asks_for_nccl = backend.lower() == "nccl"
            served = asks_for_nccl and can_serve_nccl(sys._getframe(1), "is_backend_available")
            return served or bool(stock(backend))

        replace(dist, "is_backend_available", _constant(is_backend_available))


def explain_answer(error: BaseException | None) -> None:
    """Name the variable, if the program has failed in a file that was told False."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    if frames and frames[-1].filename in _told_false:
        print_to_stderr(
            f"anyreduce: {frames[-1].filename} was told that there is no torch.distributed. If "
            f"that is why it failed, set {_VARIABLE}=1, and anyreduce stands in for it."
        )


def can_serve_nccl(frame: FrameType, function: str) -> bool:
    """Whether to tell the code in `frame`, which has called `function`, that NCCL is there."""
    if _needs_the_truth(frame):
        return False
    statement = statement_in(frame, function)
    if not statement.insists and (statement.chooses_gloo or statement.file_uses_nccl_api):
        return False
    from anyreduce._devices.discovery import count_gpus  # torch is whole by now.

    if not count_gpus():
        return False
    if os.environ.get("RANK", "0") == "0":
        note_once('NCCL is reported as available, since "nccl" is served without it')
    return True


def _answer_for_distributed(frame: FrameType, function: str) -> bool:
    if _needs_the_truth(frame) or is_being_imported("torch"):  # Then a plug-in of torch's asks.
        return False
    if (forced := switch_from_environment(_VARIABLE)) is not None:
        return forced
    if not (needed := _needs_distributed(frame, function)):
        _told_false.add(frame.f_code.co_filename)
    return needed


def _needs_distributed(frame: FrameType, function: str) -> bool:
    """Any other caller has a path for one process, which needs no stand-in."""
    # Whoever starts a script as a rank means it to take its distributed path.
    if "RANK" in os.environ and not is_installed(frame) and not has_other_ranks():
        return True
    statement = statement_in(frame, function)
    if "init_process_group" in statement.names and os.environ.get("WORLD_SIZE", "1") != "1":
        return True  # That call refuses. Without it, each rank would train alone.
    # Lightning imports these only if they are available, and then uses them regardless.
    return statement.insists or statement.names >= {"ReduceOp", "ProcessGroup"}


def has_other_ranks() -> bool:
    """Whether this process is in a group of several, from anyreduce.init() or an adapter."""
    # Not imported: torch may be only half-way through its own import.
    current_group = getattr(sys.modules.get("anyreduce._group"), "current_group", None)
    return bool(current_group and current_group())


def _true_if(
    condition: Callable[[FrameType, str], bool], stock: Callable[[], bool]
) -> Callable[[], bool]:
    return _constant(functools.wraps(stock)(lambda: condition(sys._getframe(1), stock.__name__)))


def _constant(function: Callable[..., bool]) -> Callable[..., bool]:
    """Do as torch.compiler.assume_constant_result(), which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _needs_the_truth(frame: FrameType) -> bool:
    return is_ours_or_torchs(frame) and module_of(frame) != _SAMPLER
