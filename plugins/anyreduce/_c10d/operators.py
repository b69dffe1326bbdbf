"""Serves the operators for which torch's C++ would look for a group's C++ backend.

It forwards most collectives to a Python group, but not these.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from anyreduce._c10d.process_group import ProcessGroup

_Stock: Any = dist.ProcessGroup
_Serve = Callable[..., object]  # Takes an operator's arguments. For any other group, it gives None.


def _by_method(name: str) -> _Serve:
    def serve(outputs: object, inputs: object, boxed: object, *_: object) -> object:
        if isinstance(group := _Stock.unbox(boxed), ProcessGroup):
            return outputs, getattr(group, name)(outputs, inputs, None).boxed()
        return None

    return serve


def _one_by_one(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor], group: Any
) -> object:
    if isinstance(distributed_c10d._resolve_process_group(group), ProcessGroup):
        calls = zip(kinds, zip(tensors, peers, tags, strict=True), strict=True)
        return [getattr(torch.ops._c10d_functional, kind)(*call, group) for kind, call in calls]
    return None


_OPERATORS: dict[tuple[str, str], _Serve] = {
    ("c10d", "_allgather_base_"): _by_method("all_gather_single"),
    ("c10d", "alltoall_"): _by_method("alltoall"),
    ("_c10d_functional", "batch_p2p_ops"): _one_by_one,
}


def _kernel(operator: Any, serve: _Serve) -> Callable[..., object]:
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *arguments: object) -> object:
        result = None if keys.has(torch._C.DispatchKey.Meta) else serve(*arguments)
        return operator.redispatch(keys & later_keys, *arguments) if result is None else result

    return kernel


@functools.cache  # It also keeps the libraries, with which the kernels would go.
def serve_operators() -> list[Any]:
    libraries: list[Any] = []
    for (namespace, name), serve in _OPERATORS.items():
        if operator := getattr(getattr(torch.ops, namespace), name, None):  # Not in older torch.
            libraries.append(torch.library.Library(namespace, "IMPL"))
            kernel = _kernel(operator.default, serve)
            libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)
    return libraries
