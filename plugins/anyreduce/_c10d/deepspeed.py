"""Keeps DeepSpeed off its path for Gloo, on which ZeRO-3 trains to wrong weights.

That path copies GPU tensors to the host and back, inputs included. Our groups need no such copies.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch.distributed as dist
import wrapt

from anyreduce._c10d.group_base import GroupBase
from anyreduce._patch import Stock, patch

_MODULE = "deepspeed.comm.torch"


def may_stage() -> bool:
    """Whether the program has imported a DeepSpeed that has that path. Older releases have none."""
    return hasattr(sys.modules.get(_MODULE), "stage_on_cpu")


@functools.cache
def skip_staging() -> None:
    wrapt.register_post_import_hook(_patch, _MODULE)


def _patch(module: ModuleType) -> None:
    def needs_staging(stock: Stock, tensor: Any, group: object = None) -> bool:
        is_ours = isinstance(group or dist.group.WORLD, GroupBase)
        return bool(stock(tensor, group)) and not (is_ours and tensor.is_cuda)

    if hasattr(module, "stage_on_cpu"):
        patch(module, "_needs_cpu_staging")(needs_staging)
