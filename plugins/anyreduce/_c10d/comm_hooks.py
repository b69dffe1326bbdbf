"""Lets DDP take all of torch's comm hooks over our groups."""

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from anyreduce._c10d.group_base import GroupBase
from anyreduce._patch import Stock, patch


@functools.cache
def serve_comm_hooks() -> None:
    @patch(DistributedDataParallel, "_check_comm_hook")
    def check(stock: Stock, self: Any, hook: Any) -> None:
        """By their names, stock allows the bfloat16 hooks only with NCCL."""
        if isinstance(self.process_group, GroupBase) and callable(hook):
            hook = functools.partial(hook)  # It has the signature, which stock checks too.
            hook.__name__ = "hook"
        stock(self, hook)

    @patch(DistributedDataParallel, "_register_builtin_comm_hook")
    def register(stock: Stock, self: Any, comm_hook_type: Any) -> None:
        """The float16 hook in C++ cannot read a Future that Python has completed."""
        is_fp16 = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        if is_fp16 and isinstance(self.process_group, GroupBase):
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            self.register_comm_hook(self.process_group, default_hooks.fp16_compress_hook)
            self.logger._set_comm_hook_name(str(comm_hook_type))
        else:
            stock(self, comm_hook_type)
