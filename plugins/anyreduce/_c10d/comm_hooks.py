"""Lets DDP take torch's bfloat16 comm hooks over our groups. By their names, stock wants NCCL."""

import functools
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from anyreduce._c10d.group_base import GroupBase
from anyreduce._patch import Stock, patch


@functools.cache
def allow_bf16_hooks() -> None:
    @patch(DistributedDataParallel, "_check_comm_hook")
    def check(stock: Stock, self: Any, hook: Any) -> None:
        if isinstance(self.process_group, GroupBase) and callable(hook):
            hook = functools.partial(hook)  # It has the signature, which stock checks too.
            hook.__name__ = "hook"
        stock(self, hook)
