"""all_gather with gradients, for a torch that has no torch.distributed.nn."""

from typing import Any

import torch
from torch import Tensor

from anyreduce import Group


def gather_with_gradients(tensor: Tensor, group: Group) -> Tensor:
    gathered: Tensor = _Gather.apply(tensor, group)  # type: ignore[no-untyped-call]
    return gathered


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = ctx.group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
        return total[ctx.group.rank], None
