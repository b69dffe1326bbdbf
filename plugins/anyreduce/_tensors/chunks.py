"""Copies a range of a tensor's elements, so that no tensor is ever copied whole."""

import ctypes
from collections.abc import Iterator

import torch
from torch import Tensor

# ctypes' own lets go of the GIL, and to get that back can take longer than a slot's copy.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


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


def copy_of_chunk(tensor: Tensor, start: int, length: int, device: torch.device) -> Tensor:
    read_chunk(tensor, start, chunk := torch.empty(length, dtype=tensor.dtype, device=device))
    return chunk


def flat_if_contiguous(tensor: Tensor) -> Tensor:
    """Return a flat view if there can be one, whose chunks are the quickest to find."""
    return tensor.view(-1) if tensor.is_contiguous() else tensor


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are one run of bytes, with no pending conjugation or sign."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are one run of bytes in host memory, so that `move` can copy them."""
    return type(tensor) is Tensor and tensor.is_cpu and is_dense(tensor) and tensor.data_ptr() != 0


def move(source: Tensor, target: Tensor) -> None:
    """Copy between plain tensors of one size and dtype.

    Unlike torch's loop, memmove need not first fetch a slot from the cache of its last reader.
    """
    _memmove(target.data_ptr(), source.data_ptr(), target.nbytes)


def _paired(tensor: Tensor, start: int, buffer: Tensor) -> list[tuple[Tensor, Tensor]]:
    stop = min(start + buffer.numel(), tensor.numel())
    if tensor.dim() == 1:  # The common case, with the fewest views: each takes microseconds.
        piece = tensor if stop - start == tensor.numel() else tensor[start:stop]
        span = buffer if stop - start == buffer.numel() else buffer[: stop - start]
        return [(piece, span)] if start < stop else []
    offset, pairs = 0, []
    for piece in _pieces(tensor, start, stop):
        pairs.append((piece, buffer[offset : offset + piece.numel()].view(piece.shape)))
        offset += piece.numel()
    return pairs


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
