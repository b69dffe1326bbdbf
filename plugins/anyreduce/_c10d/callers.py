"""Finds out how the caller of a collective will wait for it.

A call may return early only to a caller that would see its error. torch's C++ sees none in the
Work that we can give it, except for DDP's reducer, which takes the Future.
"""

import enum
from types import FrameType
from typing import Any

import torch
from torch.distributed import distributed_c10d


class Caller(enum.Enum):
    WAITS = "a function of torch.distributed, without async_op"
    GOES_ON = "a function of torch.distributed, with async_op=True"
    REDUCER = "DDP's reducer, during a backward pass"
    OTHER = "other C++, or code that calls the group's own methods"


def caller_of(own_frame: FrameType, opts: Any) -> Caller:
    """Go by the stack, since C++ leaves `opts.asyncOp` true, and older torch has no such field."""
    if not getattr(opts, "asyncOp", True):
        return Caller.WAITS
    frame = own_frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("torch._dynamo."):
        frame = frame.f_back  # A wrapper from never_compiled().
    if frame and frame.f_globals is vars(distributed_c10d):
        for name in ("async_op", "async_ops"):  # The second is the coalescing manager's.
            if name in frame.f_code.co_varnames:
                return Caller.GOES_ON if frame.f_locals.get(name) else Caller.WAITS
        return Caller.OTHER
    from_the_engine = frame is None or frame.f_globals is vars(torch.autograd.graph)
    return Caller.REDUCER if from_the_engine and in_a_gradient_hook() else Caller.OTHER


def is_for_a_checkpoint(frame: FrameType | None) -> bool:
    """Whether torch.distributed.checkpoint is calling, to coordinate a save or a load."""
    while frame and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.utils":
        frame = frame.f_back
    return frame is not None


def in_a_gradient_hook() -> bool:
    """Whether this runs where DDP starts a bucket, or calls a comm hook."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().endswith("::AccumulateGrad")  # MSVC adds "struct".
