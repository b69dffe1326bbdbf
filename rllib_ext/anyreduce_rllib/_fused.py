"""Steps Adam with torch's fused kernel: one launch, where the default has seven for each tensor."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

# Whoever has set one of these has chosen an implementation.
_CHOICES = ("fused", "foreach")
_NEEDS_ANOTHER = ("capturable", "differentiable")


@contextlib.contextmanager
def fused(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Fuse the steps in the block only, so that checkpoints hold the settings of stock."""
    groups = []
    for optimizer in optimizers:
        if type(optimizer) in (Adam, AdamW):
            for group in filter(_can_fuse, optimizer.param_groups):
                _move_step_counts(optimizer, group)
                groups.append(group)
    try:
        for group in groups:
            group["fused"] = True
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _can_fuse(group: dict[str, Any]) -> bool:
    if any(group[name] is not None for name in _CHOICES) or any(map(group.get, _NEEDS_ANOTHER)):
        return False
    # The CPU's kernel assumes, and does not check, that a gradient is laid out as its parameter.
    return all(
        (each.is_cpu or each.is_cuda)
        and each.dtype in (torch.float32, torch.float64)
        and each.is_contiguous()
        and not each.grad.is_sparse
        and each.grad.is_contiguous()
        for each in group["params"]
        if each.grad is not None
    )


def _move_step_counts(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Put them where the kernel reads them. A restore, or an unfused step, leaves host tensors."""
    for parameter in group["params"]:
        state = optimizer.state.get(parameter)
        if state and state["step"].device != parameter.device:
            state["step"] = state["step"].to(parameter.device)
