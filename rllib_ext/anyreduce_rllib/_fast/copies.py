"""Moves a whole batch between the host and a GPU in one copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from torch import Tensor

_ALIGNMENT = 256  # Of CUDA's allocations, which kernels may rely on.


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """tree.map_structure(), in a fraction of its time for arrays, tensors and plain dicts."""
    if isinstance(nest, np.ndarray | Tensor):
        return function(nest)
    if type(nest) is dict:
        return {key: map_leaves(function, each) for key, each in nest.items()}
    return tree.map_structure(function, nest)


def to_device(nest: Any, device: torch.device) -> Any:
    """Return these host tensors on `device`."""
    if device.type == "cpu":
        return nest
    tensors = _tensors_in(nest, lambda each: each.is_cpu)
    if device.type != "cuda" or len(tensors) < 2:
        return _replaced(nest, tensors, [each.to(device, non_blocking=True) for each in tensors])
    sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
    packed = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    for place, tensor in zip(_views(packed, sizes, tensors), tensors, strict=True):
        place.copy_(tensor)
    return _replaced(nest, tensors, _views(packed.to(device, non_blocking=True), sizes, tensors))


def to_host(nest: Any) -> Any:
    """Return `nest` with detached copies on the host in place of its tensors on a GPU."""
    if not (tensors := _tensors_in(nest, lambda each: each.is_cuda)):
        return nest
    tensors.sort(key=Tensor.element_size, reverse=True)  # So that each is aligned.
    flat = [each.detach().flatten().contiguous().view(torch.uint8) for each in tensors]
    packed = torch.cat([each.to(flat[0].device) for each in flat]).cpu()
    return _replaced(nest, tensors, _views(packed, [each.nbytes for each in tensors], tensors))


def _tensors_in(nest: Any, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    return [each for each in leaves if isinstance(each, Tensor) and is_wanted(each)]


def _views(packed: Tensor, sizes: list[int], like: list[Tensor]) -> list[Tensor]:
    parts = zip(packed.split_with_sizes(sizes), like, strict=True)
    return [part[: each.nbytes].view(each.dtype).view(each.shape) for part, each in parts]


def _replaced(nest: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_leaves(lambda each: replacements.get(id(each), each), nest)
