"""Checks the values that a backend returns, since a faulty one can return wrong ones in silence."""

from typing import Protocol

import torch

from anyreduce._errors import BackendError

# 8 MiB. NCCL sends small messages another way, which can work when the main one does not.
LIBRARY_ELEMENTS = 2 << 20


class Collectives(Protocol):
    rank: int
    world_size: int

    def all_reduce(self, tensor: torch.Tensor, op: str, /) -> object: ...

    def broadcast(self, tensor: torch.Tensor, source: int, /) -> object: ...


def check_values(backend: Collectives, device: torch.device, elements: int) -> None:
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
