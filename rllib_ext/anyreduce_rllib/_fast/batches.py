"""Converts a whole batch, and moves it between the host and a GPU in one copy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces.space_utils import unbatch
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from torch import Tensor

Batch = Any  # A dict of columns, or of each module's.
_ALIGNMENT = 256  # Of CUDA's allocations, which kernels may rely on.
_KEPT_BY_STOCK = {np.dtype(each) for each in (np.float32, np.int64, np.int32, np.uint8, bool)}
_ON_THE_HOST = {torch.float32: np.float32, torch.int64: np.int32}


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """tree.map_structure(), in a fraction of its time for arrays, tensors and plain dicts."""
    if isinstance(nest, np.ndarray | Tensor):
        return function(nest)
    if type(nest) is dict:
        return {key: map_leaves(function, each) for key, each in nest.items()}
    return tree.map_structure(function, nest)


def split_rows(column: Any) -> Any:
    """RLlib's unbatch(), in a fraction of its time for arrays and plain dicts."""
    if type(column) is np.ndarray:
        return [column[row] for row in range(len(column))]  # An iterator would end by raising.
    if type(column) is dict and column and all(map(_is_plain, column.values())):
        rows = zip(*map(split_rows, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    return unbatch(column)


def as_tensors(batch: Batch, device: Any) -> Batch:
    """RLlib's convert_to_torch_tensor(), with one copy to a GPU."""

    def convert(array: Any) -> Any:
        is_kept = type(array) is np.ndarray and array.dtype in _KEPT_BY_STOCK
        return (torch.from_numpy if is_kept and array.flags.writeable else convert_to_torch_tensor)(
            array
        )

    return _to_device(map_leaves(convert, batch), torch.device(device or "cpu"))


def as_arrays(batch: Batch, device: torch.device) -> Batch:
    """RLlib's convert_to_numpy(), with one copy from a GPU."""

    def convert(tensor: Any) -> Any:
        is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
        if is_plain and tensor.ndim and tensor.dtype in _ON_THE_HOST:
            return tensor.numpy().astype(_ON_THE_HOST[tensor.dtype])  # A module may reuse its own.
        return convert_to_numpy(tensor)

    return map_leaves(convert, batch if device.type == "cpu" else to_host(batch))


def to_host(nest: Any) -> Any:
    """Return `nest` with detached copies on the host in place of its tensors on a GPU."""
    if not (tensors := _tensors_in(nest, lambda each: each.is_cuda)):
        return nest
    tensors.sort(key=Tensor.element_size, reverse=True)  # So that each is aligned.
    # One element counts as contiguous with any stride, which view() refuses.
    flat = [each.detach().contiguous().as_strided([each.numel()], [1]) for each in tensors]
    packed = torch.cat([each.view(torch.uint8).to(flat[0].device) for each in flat]).cpu()
    return _replaced(nest, tensors, _views(packed, [each.nbytes for each in tensors], tensors))


def _to_device(nest: Any, device: torch.device) -> Any:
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


def _is_plain(column: Any) -> bool:
    return type(column) is np.ndarray or (type(column) is dict and bool(column))


def _tensors_in(nest: Any, is_wanted: Callable[[Tensor], bool]) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, nest)
    return [each for each in leaves if isinstance(each, Tensor) and is_wanted(each)]


def _views(packed: Tensor, sizes: list[int], like: list[Tensor]) -> list[Tensor]:
    parts = zip(packed.split_with_sizes(sizes), like, strict=True)
    # Without `.data`, autograd would take a change to one for a change to all.
    return [part[: each.nbytes].view(each.dtype).view(each.shape).data for part, each in parts]


def _replaced(nest: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    replacements = dict(zip(map(id, old), new, strict=True))
    return map_leaves(lambda each: replacements.get(id(each), each), nest)
