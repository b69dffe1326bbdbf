"""Serves the collectives that torch's C++ does not forward to a Python group.

For those it calls an operator, which would look for the group's C++ backend.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from anyreduce._c10d.process_group import ProcessGroup

# Each takes outputs, inputs and the group, and returns the outputs and a Work.
_METHODS = {"_allgather_base_": "all_gather_single", "alltoall_": "alltoall"}
_Stock: Any = dist.ProcessGroup


def _kernel(name: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, outputs: Any, inputs: Any, boxed: Any, *rest: Any) -> Any:
        if isinstance(group := _Stock.unbox(boxed), ProcessGroup):
            return outputs, getattr(group, _METHODS[name])(outputs, inputs, None).boxed()
        return operator.redispatch(keys & later_keys, outputs, inputs, boxed, *rest)

    return kernel


@functools.cache  # It also keeps the result, with which the kernels would go.
def serve_operators() -> object:
    library: Any = torch.library.Library("c10d", "IMPL")
    for name in _METHODS:
        library.impl(name, _kernel(name), "BackendSelect", with_keyset=True)
    return library
