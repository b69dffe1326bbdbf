"""Two sums that are made of other collectives: of sparse tensors, and NCCL's PREMUL_SUM."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyreduce._errors import OptionError
from anyreduce._tensors.aliasing import apart_from
from anyreduce._tensors.arithmetic import accumulator, divide
from anyreduce._tensors.chunks import chunks, copy_of_chunk, write_chunk

AllGather = Callable[[Sequence[Tensor], Tensor], None]


Factor = float | Tensor
_CHUNK_BYTES = 4 << 20


def reduce_sparse(all_gather: AllGather, ranks: int, tensor: Tensor, op: str) -> None:
    """Reduce a tensor such as the gradient of an embedding. Only its entries travel."""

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


def require_scalable(tensor: Tensor, factor: Factor) -> None:
    if not tensor.is_floating_point():
        raise OptionError(
            f"ReduceOp.PREMUL_SUM is not defined for {tensor.dtype} tensors. Convert the tensor."
        )
    if isinstance(factor, Tensor) and factor.numel() != 1:
        raise OptionError(f"ReduceOp.PREMUL_SUM takes one factor, but was given {factor.numel()}.")


def sum_premultiplied(
    sum_into_first: Callable[[list[Tensor]], None],
    output: Tensor | None,
    inputs: Sequence[Tensor],
    factor: Factor,
) -> None:
    """Sum each rank's values times that rank's own factor.

    It scales a copy of one chunk at a time, since the inputs must keep their values.
    """
    inputs = inputs if output is None or output is inputs[0] else apart_from([output], inputs)
    for start, length in chunks(inputs[0].numel(), _CHUNK_BYTES // inputs[0].element_size()):
        parts = [copy_of_chunk(tensor, start, length, tensor.device) for tensor in inputs]
        for part in parts:
            part.mul_(factor.to(part.device).view(()) if isinstance(factor, Tensor) else factor)
        sum_into_first(parts)
        if output is not None:
            write_chunk(output, start, parts[0])
