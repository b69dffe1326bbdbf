"""The host's sum for two ranks: each sums half of a chunk, and answers in the sender's slot.

Where two cores share no cache, to move a line between them costs far more than to add to it. This
way a line crosses once in each direction.

A chunk takes two steps, so the answer is read from what has become the next stage. No other
collective of two ranks that sum on the host writes to that stage in its first step.
"""

import functools
import itertools

from torch import Tensor

from anyreduce._backends.shm.buffer import CURRENT, NEXT, SharedBuffer
from anyreduce._tensors.arithmetic import combine
from anyreduce._tensors.chunks import chunks, is_plain, move

_OWN_LANE = 1  # Which the other rank does not read.


def reduce_in_halves(buffer: SharedBuffer, tensor: Tensor, op: str, keep: bool) -> None:
    halves = _halves(tensor.numel(), buffer.slot_bytes // tensor.element_size())
    if keep and is_plain(tensor):
        _in_place(buffer, tensor, op, halves)
    else:
        with buffer.duplex(tensor):
            _staged(buffer, tensor, op, halves, keep)


@functools.lru_cache(64)
def _halves(elements: int, size: int) -> list[tuple[int, int]]:
    return [(length // 2, length - length // 2) for _, length in chunks(elements, size)]


def _in_place(buffer: SharedBuffer, tensor: Tensor, op: str, halves: list[tuple[int, int]]) -> None:
    rank, other, dtype = buffer.rank, 1 - buffer.rank, tensor.dtype
    flat = tensor if tensor.dim() == 1 else tensor.view(-1)
    pieces = flat.split_with_sizes(list(itertools.chain(*halves)))
    for own, others in zip(pieces[rank::2], pieces[other::2], strict=True):
        sent = buffer.slots(CURRENT, dtype, 0, others.shape)[rank]
        received = buffer.slots(CURRENT, dtype, 0, own.shape)[other]
        move(others, sent)
        buffer.step()
        _answer(rank, own, received, op)
        buffer.step()
        move(sent, others)


def _staged(
    buffer: SharedBuffer, tensor: Tensor, op: str, halves: list[tuple[int, int]], keep: bool
) -> None:
    """Take the steps of `_in_place`, for a tensor that the host cannot sum into."""
    rank, dtype, size = buffer.rank, tensor.dtype, sum(halves[0])

    def slots_of(chunk: int, stage: int) -> list[tuple[int, Tensor]]:
        """Return where each half starts, and this rank's slot for it."""
        starts = chunk * size, chunk * size + halves[chunk][0]
        return [
            (starts[half], buffer.slots(stage, dtype, _OWN_LANE * (half == rank), (length,))[rank])
            for half, length in enumerate(halves[chunk])
        ]

    def put(chunk: int, stage: int) -> None:
        for start, slot in slots_of(chunk, stage) if chunk < len(halves) else ():
            buffer.put(tensor, start, slot)

    put(0, CURRENT)
    for chunk in range(len(halves)):
        slots = slots_of(chunk, CURRENT)
        own = slots[rank][1]
        received = buffer.slots(CURRENT, dtype, 0, own.shape)[1 - rank]
        buffer.step()
        _answer(rank, own, received, op)
        buffer.step(functools.partial(put, chunk + 1, NEXT))
        for start, slot in slots if keep else ():
            buffer.take(tensor, start, slot)


def _answer(rank: int, own: Tensor, received: Tensor, op: str) -> None:
    combine((received, own) if rank else (own, received), op, out=own)
    move(own, received)
