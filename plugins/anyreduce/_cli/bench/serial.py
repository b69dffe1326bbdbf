"""DDP with its overlap switched off, to compare with. Import it only with torch.distributed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyreduce._group import Group


def wrap_without_overlap(group: Group, model: nn.Module, **options: Any) -> nn.Module:
    wrapped: Any = group.wrap(model, **options)
    wrapped.register_comm_hook(None, _average_at_once)
    return wrapped  # type: ignore[no-any-return]


def _average_at_once(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    dist.all_reduce(mean := bucket.buffer().div_(dist.get_world_size()))
    future = torch.futures.Future[Tensor]()
    future.set_result(mean)
    return future
