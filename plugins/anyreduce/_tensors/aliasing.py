"""Tensors that share memory, with themselves or with each other. Chunked copies would mix them."""

from collections.abc import Sequence

from torch import Tensor

from anyreduce._errors import OptionError


def writable(tensor: Tensor) -> Tensor:
    """Return `tensor`, if a collective can write a value of its own to each element."""
    if not tensor.is_contiguous() and _overlaps_itself(tensor):
        raise OptionError(
            "A collective cannot write to this tensor, since its elements share memory, as after "
            f"expand() or unfold(): its shape is {list(tensor.shape)}, and its strides are "
            f"{list(tensor.stride())}.\nUse tensor.contiguous()."
        )
    return tensor


def apart_from(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `inputs`, with a copy for each that could be overwritten before it is read.

    One that is exactly an output stays, since a chunk is sent before the same chunk is received.
    Call this in the collective's turn, since the calls ahead of it may still write to the inputs.
    """
    written = [(_span(output), output.is_contiguous()) for output in outputs if output.numel()]

    def is_safe(tensor: Tensor) -> bool:
        start, end = own = _span(tensor)
        return all(
            end <= other[0]
            or other[1] <= start
            or (other == own and dense and tensor.is_contiguous())
            for other, dense in written
        )

    return [tensor if is_safe(tensor) else tensor.detach().clone() for tensor in inputs]


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    """Return the address of the first byte, and of the one after the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum(
        stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )
    return start, start + (last + 1) * tensor.element_size()
