"""Opens a group of ours in place of NCCL or Gloo, under the name that the program asked for.

All of this works beneath init_process_group() and new_group(), in the helper that they share. So
stock checks the arguments, and it does not matter how a library has imported those functions.
"""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from anyreduce._c10d.group_base import GroupBase, Identity, name_in_torch
from anyreduce._devices.discovery import count_gpus
from anyreduce._log import note_once, summarize
from anyreduce._patch import Stock, replace
from anyreduce._plan import Plan
from anyreduce._rendezvous.sockets import LOOPBACK
from anyreduce._table import install_on_import
from anyreduce._torch.table import BORROWED_NAME

Call = Mapping[str, Any]  # The helper's arguments.

_POSITIONAL = "group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"
_LIBRARY_ARGUMENTS = ("backend_options", "pg_options", "device_id")
# The first with all that we can do, so that no library tries a later release's features.
_NCCL_VERSION = 2 << 32 | 11 << 16 | 4


def read_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the helper's arguments by name, or None if torch is not the caller.

    Libraries call it to join processes of another job. They also wrap it, and hide its signature.
    """
    call = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
    is_torchs = call.get("global_ranks_in_group") or call.get("group_desc") == "default_pg"
    return call if is_torchs and len(args) <= len(_POSITIONAL) else None


def libraries_by_device(backend: str) -> dict[str, str]:
    """Read such names as "cpu:gloo,cuda:nccl". The result is empty for any other library."""
    named = {part.rpartition(":")[2] for part in backend.lower().split(",")}
    if not named <= {"nccl", "gloo", "undefined"}:
        return {}
    config = c10d.BackendConfig(c10d.Backend(backend))
    libraries: dict[str, str] = dict(config.get_device_backend_map())
    if backend == "undefined" and "cuda" not in libraries and count_gpus():
        libraries["cuda"] = "nccl"  # Older torch leaves out a library that it lacks.
    return libraries if set(libraries.values()) <= {"nccl", "gloo"} else {}


def open_in_place(stock: Stock, call: Call, plan: Plan) -> Any:
    """Have stock's helper open a group of ours, which then answers as the one asked for would."""
    asked, libraries = call["backend"], libraries_by_device(call["backend"])
    own = {name: value for name, value in call.items() if name not in _LIBRARY_ARGUMENTS}
    if own["timeout"] is c10d.default_pg_nccl_timeout:  # Ours is longer: rank 0 may be saving.
        own["timeout"] = c10d.default_pg_timeout
    group, store = stock(**own | {"backend": name_in_torch(plan)})
    if isinstance(group, GroupBase):  # Else this rank is no member.
        name = "nccl" if "nccl" in libraries.values() else "gloo"
        # In stock's order. With no GPU, a script's "nccl" can only mean the CPU.
        devices = [device for device in reversed(libraries) if device != "cuda" or count_gpus()]
        group.identity = Identity(name, tuple(devices) or ("cpu",), is_borrowed=True)
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = ",".join(map(":".join, libraries.items()))
        if name == "nccl" and not hasattr(torch._C, "_nccl_version"):
            # By that name, torch's profiler and its log of errors go on to ask for the version.
            replace(torch._C, "_nccl_version", lambda: _NCCL_VERSION, must_exist=False)
            replace(torch._C, "_nccl_version_suffix", bytes, must_exist=False)
        if len(set(libraries.values())) > 1:
            group.separate_host_calls(store, is_bound=bool(call.get("device_id")))
        _install()
        if call.get("device_id"):  # Ours stays unbound, or torch would try to split it.
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current")
    return group, store


@functools.cache
def _install() -> None:
    # Only once it is whole does DeepSpeed know its version.
    handlers = {"_needs_cpu_staging": _needs_staging}
    wrapt.register_post_import_hook(
        lambda _: install_on_import(BORROWED_NAME, handlers), "deepspeed"
    )


def _needs_staging(stock: Stock, tensor: Tensor, group: object = None) -> bool:
    """Keep DeepSpeed off its path for Gloo, on which ZeRO-3 trains to wrong weights.

    That path copies GPU tensors to the host and back, inputs included. Ours need no such copies.
    """
    is_ours = isinstance(group or dist.group.WORLD, GroupBase)
    return bool(stock(tensor, group)) and not (is_ours and tensor.is_cuda)


def serve_subgroup(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """While the default group is ours, serve a group whose library cannot start, or was served."""
    call, default = read_call(args, kwargs), dist.group.WORLD
    if not (call and isinstance(default, GroupBase)):
        return stock(*args, **kwargs)
    if not (libraries := libraries_by_device(asked := call["backend"])):
        return stock(**call)
    if not default.identity.is_borrowed:
        faults = (_fault_of(library, default.plan) for library in sorted(libraries.values()))
        if not (reason := next(filter(None, faults), None)):
            return stock(**call)
        if dist.get_rank() == 0:
            note_once(f'new_group("{asked}") is served by {default.plan.backend}: {reason}')
    return open_in_place(stock, call, default.plan)


def why_gloo_cannot_start() -> str | None:
    if not dist.is_gloo_available():
        return "torch was built without Gloo"
    try:
        dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)
    except RuntimeError as error:
        return f"Gloo raises {summarize(error)}"
    return None


def _fault_of(library: str, plan: Plan) -> str | None:
    if library == "gloo":
        return why_gloo_cannot_start()
    return (
        plan.passed_over.get("nccl") if dist.is_nccl_available() else "torch was built without NCCL"
    )
