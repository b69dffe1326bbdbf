"""Checks the private names that every group needs, and gives the core those that several use."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from anyreduce._table import install_on_import
from anyreduce._torch.table import ALWAYS, FOR_GPUS

install_on_import([*ALWAYS, *(FOR_GPUS if torch.backends.cuda.is_built() else ())])

InferenceMode = torch._C._InferenceMode  # torch.inference_mode() is twice as slow to enter.
is_profiling = torch._C._autograd._profiler_enabled


def has_context(gpu: int) -> bool:
    bindings: Any = torch._C
    return bool(bindings._cuda_hasPrimaryContext(gpu))


def abort_group(group: Any = None) -> None:
    """Before torch had a function for this, to destroy a group was to abort it."""
    getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)(group)


def override_operator(namespace: str, name: str, serve: Callable[..., object]) -> object:
    """Have `serve` see each call first, while the result is kept. None passes a call on."""
    operator = getattr(getattr(torch.ops, namespace), name).default
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *arguments: object) -> object:
        result = None if keys.has(torch._C.DispatchKey.Meta) else serve(*arguments)
        return operator.redispatch(keys & later_keys, *arguments) if result is None else result

    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library
