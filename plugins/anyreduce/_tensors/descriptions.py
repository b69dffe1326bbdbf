"""Describes a collective call in words. Ranks compare these to find that they disagree."""

import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from anyreduce._errors import OptionError


def describe_dtype(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        raise OptionError(
            "Sparse tensors can go only through torch.distributed's all_reduce, as in its DDP. "
            "Use to_dense(), or for gradients, sparse=False in the embedding layer."
        )
    return _name_of(tensor.dtype)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(tensor: Tensor, contents: str = "") -> str:
    return f"{tensor.numel()} x {describe_dtype(tensor)}{contents and ': '}{contents}"


def describe_sparse(tensor: Tensor) -> str:
    sparse, dense = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    return f"sparse {list(sparse)} x {list(dense)} x {_name_of(tensor.dtype)}"


def describe_set(what: str, members: Sequence[object]) -> str:
    """Tell apart sets of tensors that fill a buffer of the same size, in few characters."""
    return f"{what} (set {zlib.crc32(repr(members).encode()):08x})"
