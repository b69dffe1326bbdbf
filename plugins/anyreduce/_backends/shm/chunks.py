"""Copies a range of a tensor's elements, so that no tensor is ever copied whole."""

import ctypes
from collections.abc import Iterator

from torch import Tensor


def chunks(elements: int, size: int) -> Iterator[tuple[int, int]]:
    """Yield starts and lengths: at least one, since ranks compare calls on empty tensors too."""
    for start in range(0, max(elements, 1), size):
        yield start, min(size, elements - start)


def read_chunk(tensor: Tensor, start: int, buffer: Tensor, non_blocking: bool = False) -> None:
    """Fill the flat `buffer` with the elements from `start` on, as far as there are any."""
    for piece, span in _paired(tensor, start, buffer):
        span.copy_(piece, non_blocking)


def write_chunk(tensor: Tensor, start: int, buffer: Tensor, non_blocking: bool = False) -> None:
    """Copy the flat `buffer` into the elements from `start` on."""
    for piece, span in _paired(tensor, start, buffer):
        piece.copy_(span, non_blocking)


def copy_into_slot(chunk: Tensor, slot: Tensor) -> None:
    """Copy a host tensor into a slot of the same shape and dtype.

    Unlike torch's loop, memmove need not first fetch the slot from the cache of its last reader.
    """
    plain = type(chunk) is Tensor and chunk.is_contiguous()
    if plain and not (chunk.is_conj() or chunk.is_neg()) and (source := chunk.data_ptr()):
        ctypes.memmove(slot.data_ptr(), source, slot.nbytes)
    else:
        slot.copy_(chunk)


def _paired(tensor: Tensor, start: int, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    offset = 0
    for piece in _pieces(tensor, start, min(start + buffer.numel(), tensor.numel())):
        yield piece, buffer[offset : offset + piece.numel()].view(piece.shape)
        offset += piece.numel()


def _pieces(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yield views of elements `start` to `stop`, in row-major order whatever the strides."""
    if start < stop and tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
        return
    while start < stop:
        row_size = tensor.numel() // len(tensor)
        row, offset = divmod(start, row_size)
        if offset == 0 and (rows := (stop - start) // row_size):
            yield tensor[row : row + rows]
            start += rows * row_size
        else:
            end = min(row_size, offset + stop - start)
            yield from _pieces(tensor[row], offset, end)
            start += end - offset
