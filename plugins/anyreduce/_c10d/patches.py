"""Patches torch where it takes a group to be NCCL's or Gloo's, or looks for its C++ backend."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from anyreduce._c10d import callbacks, work
from anyreduce._c10d.async_saves import track_saves
from anyreduce._c10d.group_base import GroupBase
from anyreduce._c10d.process_group import ProcessGroup
from anyreduce._c10d.stand_ins import serve_subgroup
from anyreduce._patch import Stock, replace
from anyreduce._process.serving import is_serving
from anyreduce._table import Handler, install_on_import
from anyreduce._torch.private import override_operator
from anyreduce._torch.table import OUR_GROUP, OUR_GROUP_ON_GPUS

_Stock: Any = dist.ProcessGroup
_Serve = Callable[..., object]  # Takes an operator's arguments. For any other group, it gives None.


@functools.cache
def install_patches() -> None:
    handlers: dict[str, Handler] = {
        "_shutdown_backend": _shut_down,
        "DistributedDataParallel._check_comm_hook": _check_comm_hook,
        "DistributedDataParallel._register_builtin_comm_hook": _register_builtin_comm_hook,
        "DefaultAllGather.__call__": _prefetch,
        "Work.wait": work.wait,
        **{f"Work.{name}": work.redirected for name in work.WORK_METHODS},
        "Reducer._set_forward_pass_work_handle": work.set_forward_pass_work,
        "_accelerator_synchronizeDevice": work.synchronize,
        "Future.then": callbacks.then,
        "Future.add_done_callback": callbacks.add_callback,
        "_collect_all": callbacks.collect_all,
    }
    if not is_serving():  # Else the hook's patch calls it.
        handlers["_new_process_group_helper"] = serve_subgroup
    install_on_import(OUR_GROUP, handlers)
    if torch.backends.cuda.is_built():
        install_on_import(OUR_GROUP_ON_GPUS, {"_cuda_synchronize": work.synchronize})
    if c10d.default_pg_nccl_timeout is None:
        replace(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
    _serve_operators()
    track_saves()


def _shut_down(stock: Stock, group: dist.ProcessGroup) -> None:
    if isinstance(group, GroupBase):
        group.shutdown()
    else:
        stock(group)


def _check_comm_hook(stock: Stock, ddp: Any, hook: Any) -> None:
    """By their names, stock allows the bfloat16 hooks only with NCCL."""
    if isinstance(ddp.process_group, GroupBase) and callable(hook):
        hook = functools.partial(hook)  # It has the signature, which stock checks too.
        hook.__name__ = "hook"
    stock(ddp, hook)


def _register_builtin_comm_hook(stock: Stock, ddp: Any, comm_hook_type: Any) -> None:
    """The float16 hook in C++ cannot read a Future that Python has completed."""
    is_fp16 = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
    if is_fp16 and isinstance(ddp.process_group, GroupBase):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        ddp.register_comm_hook(ddp.process_group, default_hooks.fp16_compress_hook)
        ddp.logger._set_comm_hook_name(str(comm_hook_type))
    else:
        stock(ddp, comm_hook_type)


def _prefetch(
    stock: Stock,
    self: object,
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: object,
    async_op: bool = False,
) -> Any:
    """Let FSDP2 gather the next layer during the backward pass of this one.

    It prefetches by a blocking call on a side stream. NCCL's returns at once, but ours holds the
    host, which then gives the GPU nothing to do. FSDP2 waits for any Work that this returns.
    """
    # In the forward pass it blocks while the GPU is still at the layer before, so nothing is lost.
    in_backward = torch._C._current_graph_task_id() != -1
    prefetches = in_backward and isinstance(group, GroupBase)
    return stock(self, output_tensor, input_tensor, group, async_op or prefetches)


def _by_method(name: str) -> _Serve:
    def serve(outputs: object, inputs: object, boxed: object, *_: object) -> object:
        if isinstance(group := _Stock.unbox(boxed), ProcessGroup):
            return outputs, getattr(group, name)(outputs, inputs, None).boxed()
        return None

    return serve


def _one_by_one(
    kinds: list[str], peers: list[int], tags: list[int], tensors: list[Tensor], group: Any
) -> object:
    if isinstance(c10d._resolve_process_group(group), ProcessGroup):
        calls = zip(kinds, zip(tensors, peers, tags, strict=True), strict=True)
        return [getattr(torch.ops._c10d_functional, kind)(*call, group) for kind, call in calls]
    return None


_OPERATORS: dict[tuple[str, str], _Serve] = {
    ("c10d", "_allgather_base_"): _by_method("all_gather_single"),
    ("c10d", "alltoall_"): _by_method("alltoall"),
    ("_c10d_functional", "batch_p2p_ops"): _one_by_one,
}


@functools.cache  # It also keeps the libraries, with which the kernels would go.
def _serve_operators() -> list[Any]:
    """torch's C++ forwards most collectives to a Python group, but not these."""
    return [
        override_operator(namespace, name, serve)
        for (namespace, name), serve in _OPERATORS.items()
        if hasattr(getattr(torch.ops, namespace), name)  # Not in older torch.
    ]
