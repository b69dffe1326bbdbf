"""Describes a collective call in words. Ranks compare these to find that they disagree."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from anyreduce._errors import CollectiveError, OptionError
from anyreduce._log import name_ranks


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


def disagreement(
    names: Sequence[int], descriptions: Sequence[str], locations: Sequence[str]
) -> CollectiveError:
    """Each argument has an entry for each rank."""
    ranks_by_call = defaultdict(list)
    for name, description, location in zip(names, descriptions, locations, strict=False):
        ranks_by_call[description + (location and f"\n    at {location}")].append(name)
    sides = "".join(f"  {name_ranks(ranks)}: {call}\n" for call, ranks in ranks_by_call.items())
    fix = "Every rank must make the same calls, in the same order, on the same dtype and size."
    if len(set(locations)) > 1:
        fix += (
            "\nThe usual causes are ranks with different numbers of batches, and a call that only "
            "rank 0 makes."
        )
    if any("backward pass" in description for description in descriptions):
        fix += (
            "\nThat includes each backward() of a wrapped model, with the same parameters frozen. "
            "For one on a single rank, call the wrapper inside no_sync()."
        )
    return CollectiveError(f"The ranks disagree on what to do next.\n{sides}{fix}")
