"""The sum of sparse tensors, such as the gradients of an embedding. Only their entries travel."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyreduce._backends.arithmetic import accumulator, divide
from anyreduce._errors import OptionError

AllGather = Callable[[Sequence[Tensor], Tensor], None]


def require_sparse_op(op: str) -> None:
    if op not in ("sum", "mean"):
        raise OptionError(f'op="{op}" is not defined for sparse tensors. Use a sum, or to_dense().')


def reduce_sparse(all_gather: AllGather, ranks: int, tensor: Tensor, op: str) -> None:
    def gathered(part: Tensor, counts: list[int]) -> Tensor:
        """Join the ranks' rows. They travel padded to the most that any rank has."""
        padded = part.new_zeros(max(counts), *part.shape[1:])
        padded[: len(part)] = part
        all_gather(parts := part.new_empty(ranks, *padded.shape).unbind(), padded)
        return torch.cat([each[:count] for each, count in zip(parts, counts, strict=True)])

    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = tensor.coalesce()
        indices, values = own.indices().t(), own.values()
    counts = gathered(torch.tensor([len(values)], device="cpu"), [1] * ranks).tolist()
    indices, values = gathered(indices, counts), gathered(values, counts)

    rows, places = indices.unique(dim=0, return_inverse=True)
    total = values.new_zeros(len(rows), *values.shape[1:], dtype=accumulator(values.dtype, op))
    # A rank at a time, so that no place is added to twice at once, and all get the same bits.
    for place, part in zip(places.split(counts), values.split(counts), strict=True):
        total.index_add_(0, place, part.to(total.dtype))
    if op == "mean":
        divide(total, ranks)
    # Its parts are replaced, and ones that are made in inference mode could never be changed.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        entries = rows.t().clone(memory_format=torch.contiguous_format)
        result = total.to(tensor.dtype, copy=True)
        tensor.copy_(
            torch.sparse_coo_tensor(
                entries, result, tensor.shape, is_coalesced=True, check_invariants=False
            )
        )
