"""NCCL's PREMUL_SUM: a sum of each rank's values times that rank's own factor."""

from collections.abc import Callable, Sequence

from torch import Tensor

from anyreduce._backends.aliasing import apart_from
from anyreduce._backends.chunks import chunks, copy_of_chunk, write_chunk
from anyreduce._errors import OptionError

Factor = float | Tensor

_CHUNK_BYTES = 4 << 20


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
    """Scale a copy of one chunk at a time, since the inputs must keep their values."""
    inputs = inputs if output is None or output is inputs[0] else apart_from([output], inputs)
    for start, length in chunks(inputs[0].numel(), _CHUNK_BYTES // inputs[0].element_size()):
        parts = [copy_of_chunk(tensor, start, length, tensor.device) for tensor in inputs]
        for part in parts:
            part.mul_(factor.to(part.device).view(()) if isinstance(factor, Tensor) else factor)
        sum_into_first(parts)
        if output is not None:
            write_chunk(output, start, parts[0])
