"""Checks the values that a backend returns, since a faulty one can return wrong ones in silence."""

import torch

from anyreduce._backends.base import Backend
from anyreduce._errors import BackendError


def check_values(backend: Backend, device: torch.device, elements: int) -> None:
    ranks = backend.world_size
    # Small whole numbers add exactly in any order, and none of these is zero.
    pattern = (torch.arange(elements, device="cpu") % 251 + 1).to(torch.float32)
    total = (pattern * (backend.rank + 1)).to(device)
    copy = total.clone()
    backend.all_reduce(total, "sum")
    backend.broadcast(copy, ranks - 1)
    wrong = (total.cpu() != pattern * (ranks * (ranks + 1) // 2)) | (copy.cpu() != pattern * ranks)
    if wrong.any():
        raise BackendError(f"returned {int(wrong.sum()):,} wrong values out of {elements:,}")
