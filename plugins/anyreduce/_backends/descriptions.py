"""Describes a collective call in words. Ranks compare these to find that they disagree."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from anyreduce._errors import CollectiveError, OptionError
from anyreduce._log import name_ranks


def describe_dtype(tensor: Tensor) -> str:
    if tensor.layout != torch.strided:
        raise OptionError(
            "Sparse tensors cannot go through anyreduce's collectives. Use to_dense(), "
            "or for gradients, sparse=False in the embedding layer."
        )
    return str(tensor.dtype).removeprefix("torch.")


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} x {describe_dtype(tensor)}"


def disagreement(descriptions: Mapping[int, str]) -> CollectiveError:
    ranks_by_call = defaultdict(list)
    for rank, description in sorted(descriptions.items()):
        ranks_by_call[description].append(rank)
    sides = "".join(f"  {name_ranks(ranks)}: {call}\n" for call, ranks in ranks_by_call.items())
    return CollectiveError(
        f"The ranks disagree on what to do next.\n{sides}"
        "Every rank must make the same calls, in the same order, on the same dtype and size."
    )
