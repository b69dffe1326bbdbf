"""Lets FSDP2 gather the next layer during the backward pass of this one.

It prefetches by a blocking call on a side stream. NCCL's returns at once, but ours holds the host,
which then gives the GPU nothing to do. FSDP2 waits for any Work that its all-gather returns.
"""

import functools
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from anyreduce._c10d.group_base import GroupBase
from anyreduce._patch import Stock, patch


def _all_gather(
    stock: Stock,
    self: object,
    output_tensor: Tensor,
    input_tensor: Tensor,
    group: object,
    async_op: bool = False,
) -> Any:
    # In the forward pass it blocks while the GPU is still at the layer before, so nothing is lost.
    in_backward = torch._C._current_graph_task_id() != -1
    prefetches = in_backward and isinstance(group, GroupBase)
    return stock(self, output_tensor, input_tensor, group, async_op or prefetches)


def _patch(collectives: ModuleType) -> None:
    if hasattr(collectives, "DefaultAllGather"):  # Older releases have no such hook.
        patch(collectives.DefaultAllGather, "__call__")(_all_gather)


@functools.cache
def prefetch_in_background() -> None:
    """Do so once the program imports FSDP2, which takes a second."""
    wrapt.register_post_import_hook(_patch, "torch.distributed.fsdp._fully_shard._fsdp_collectives")
