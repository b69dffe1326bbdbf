"""Zeroes NaN and infinite gradients, with a few kernels for each optimizer and no wait."""

import cmath
import collections
import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from anyreduce_rllib._gradients import parameters_of


@torch.no_grad()
def zero_non_finite(optimizer: Optimizer) -> Tensor | None:
    """Set such entries to zero. Return whether there were any, or None if surely not."""
    parameters: list[Any] = [each for each in parameters_of([optimizer]) if each.grad is not None]
    # On the host, a look costs no wait, and saves the copies.
    if all(each.is_cpu and cmath.isfinite(each.grad.sum().item()) for each in parameters):
        return None
    found, alike = [], collections.defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad).is_sparse:
            parameter.grad = gradient = gradient.coalesce().clone()
            found.append(_clean(gradient.values()))
        elif parameter.is_contiguous():
            alike[gradient.device, gradient.dtype].append(parameter)
        else:  # Such as channels_last, whose layout a flat buffer would lose.
            parameter.grad = gradient = gradient.clone()
            found.append(_clean(gradient))
    for together in alike.values():
        flat = torch.cat([each.grad.reshape(-1) for each in together])
        found.append(_clean(flat))
        parts = flat.split([each.numel() for each in together])
        for parameter, part in zip(together, parts, strict=True):
            parameter.grad = part.view_as(parameter)
    return functools.reduce(lambda a, b: a | b.to(a.device), found)


def _clean(values: Tensor) -> Tensor:
    # Zero times a finite number is zero, and NaN otherwise. This is faster than isfinite().
    found = values.mul(0).sum().isnan()
    values.nan_to_num_(0, posinf=0, neginf=0)
    return found
