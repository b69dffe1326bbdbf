"""Checks the values that a backend returns, since a faulty one can return wrong ones in silence."""

import torch

from anyreduce._backends.base import Collectives
from anyreduce._errors import BackendError


def check_values(collectives: Collectives, device: torch.device, elements: int) -> None:
    ranks = collectives.world_size
    # Small whole numbers add exactly in any order, and none of these is zero.
    pattern = (torch.arange(elements, device="cpu") % 251 + 1).to(torch.float32)
    total = (pattern * (collectives.rank + 1)).to(device)
    copy = total.clone()
    collectives.all_reduce(total, "sum")
    collectives.broadcast(copy, ranks - 1)
    wrong = (total.cpu() != pattern * (ranks * (ranks + 1) // 2)) | (copy.cpu() != pattern * ranks)
    if wrong.any():
        raise BackendError(f"returned {int(wrong.sum()):,} wrong values out of {elements:,}")
