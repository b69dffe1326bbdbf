"""Reduces a tensor through the buffer, chunk by chunk. All ranks end with the same bits.

Which steps are taken depends on nothing that may differ between ranks, such as a tensor's device.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from anyreduce._backends.shm.buffer import CURRENT, NEXT, PREVIOUS, SharedBuffer
from anyreduce._backends.shm.halves import reduce_in_halves
from anyreduce._tensors.arithmetic import accumulator, combine
from anyreduce._tensors.chunks import (
    chunks,
    copy_of_chunk,
    flat_if_contiguous,
    is_plain,
    move,
    write_chunk,
)
from anyreduce._tensors.conversions import HOST

# Up to here, a second exchange of signals costs more than sharing out the sums saves.
_SMALL_BYTES = 1 << 16


class Task(NamedTuple):
    """One sum: `worker` adds what `sources` hold, over one of `shares` equal parts of a chunk."""

    worker: int
    sources: Sequence[int]
    share: int = 0
    shares: int = 1

    def span(self, length: int) -> slice:
        return slice(length * self.share // self.shares, length * (self.share + 1) // self.shares)


class Schedule(NamedTuple):
    """Rounds of tasks, at most one for each rank. Every rank gets the last round's results."""

    rounds: Sequence[Sequence[Task]]
    on_host: bool = False  # Otherwise a worker sums where its tensor is.


def schedule(reduction: str, world_size: int) -> Schedule:
    """Return which rank sums which share of whose values, under this `reduction` option."""
    ranks = range(world_size)
    if reduction == "first_gpu":
        return Schedule([[Task(0, ranks)]])
    if reduction == "hierarchical":
        size = math.ceil(math.sqrt(world_size))
        leaders = ranks[::size]
        within = [Task(leader, ranks[leader : leader + size]) for leader in leaders]
        return Schedule([within, _shared_out(leaders)] if leaders[1:] else [within])
    return Schedule([_shared_out(ranks)], on_host=reduction == "cpu")


def _shared_out(ranks: Sequence[int]) -> list[Task]:
    return [Task(rank, ranks, share, len(ranks)) for share, rank in enumerate(ranks)]


def slot_bytes_for(schedule: Schedule) -> int:
    """Return the size of a slot. For each that a GPU fills or empties, the host waits once."""
    if schedule.on_host:
        return 1 << 20
    # As for two ranks on one card, where each wait also costs a switch between their processes.
    one_sums_two = [len(task.sources) for task in schedule.rounds[0]] == [2]
    return 8 << 20 if one_sums_two else 4 << 20


def reduce(
    buffer: SharedBuffer, schedule: Schedule, tensor: Tensor, op: str, *, keep: bool
) -> None:
    if schedule.on_host and tensor.nbytes <= _SMALL_BYTES:
        _each_sums_all(buffer, tensor, op, keep)
    elif schedule.on_host and buffer.world_size == 2:
        reduce_in_halves(buffer, tensor, op, keep)
    else:
        _Pipeline(buffer, schedule, tensor, op, keep).run()


def _each_sums_all(buffer: SharedBuffer, tensor: Tensor, op: str, keep: bool) -> None:
    """Reduce in one step: every rank sums all slots, in an order that makes the results equal."""
    if is_plain(tensor):
        parts = buffer.slots(CURRENT, tensor.dtype, 0, tensor.shape)
        move(tensor, parts[buffer.rank])
        buffer.step()
        if keep:
            if buffer.rank < 2:  # Its own values are read before a sum overwrites them.
                parts = (*parts[: buffer.rank], tensor, *parts[buffer.rank + 1 :])
            combine(parts, op, out=tensor)
        return
    parts = buffer.slots(CURRENT, tensor.dtype, 0, (tensor.numel(),))
    buffer.put(tensor, 0, parts[buffer.rank])
    buffer.step()
    if keep:
        total = buffer.slots(PREVIOUS, tensor.dtype, 1, (tensor.numel(),))[buffer.rank]
        combine(parts, op, out=total)
        buffer.take(tensor, 0, total)


class _Pipeline:
    """A pipelined reduction: in a step, each round sums its own chunk while one more is copied.

    So a chunk costs one wait for the GPU and one exchange of signals, whatever the rounds.
    """

    def __init__(
        self, buffer: SharedBuffer, schedule: Schedule, tensor: Tensor, op: str, keep: bool
    ) -> None:
        self._buffer, self._rounds = buffer, schedule.rounds
        self._tensor = flat_if_contiguous(tensor)
        self._op, self._keep = op, keep
        self._place = HOST if schedule.on_host else tensor.device
        self._in_place = self._place == tensor.device  # Then its own share need not travel.
        self._tasks = [
            next((task for task in tasks if task.worker == buffer.rank), None)
            for tasks in self._rounds
        ]
        partial = [accumulator(tensor.dtype, op)] * (len(self._rounds) - 1)
        self._dtypes = [tensor.dtype, *partial, tensor.dtype]  # Of each lane.
        size = buffer.slot_bytes // max(dtype.itemsize for dtype in self._dtypes)
        self._chunks = dict(enumerate(chunks(tensor.numel(), size)))

    def run(self) -> None:
        rounds = len(self._rounds)
        with self._buffer.duplex(self._tensor):
            self._copy_in(0, CURRENT)
            for step in range(len(self._chunks) + rounds):
                for round_ in range(rounds):
                    self._sum(step - 1 - round_, round_)
                self._copy_out(step - 1 - rounds)  # Only now, to cross the sums on their way.
                self._buffer.step(functools.partial(self._copy_in, step + 1, NEXT))
        self._copy_out(len(self._chunks) - 1)

    def _copy_in(self, chunk: int, stage: int) -> None:
        if chunk not in self._chunks:
            return
        start, length = self._chunks[chunk]
        task = self._tasks[0]
        kept = task.span(length) if task and self._in_place else slice(0, 0)
        slot = self._buffer.slots(stage, self._tensor.dtype)[self._buffer.rank]
        for first, end in ((0, kept.start), (kept.stop, length)):
            if first < end:
                self._buffer.put(self._tensor, start + first, slot[first:end])

    def _sum(self, chunk: int, round_: int) -> None:
        buffer, task = self._buffer, self._tasks[round_]
        if task is None or chunk not in self._chunks:
            return
        start, length = self._chunks[chunk]
        span = task.span(length)
        slots = buffer.slots(PREVIOUS, self._dtypes[round_], round_)
        own = None
        if round_ == 0 and self._in_place:
            own = self._own_part(start + span.start, span.stop - span.start)
        parts = [
            own
            if own is not None and source == buffer.rank
            else buffer.fetch(slots[source][span], self._place)
            for source in task.sources
        ]
        slot = buffer.slots(CURRENT, self._dtypes[round_ + 1], round_ + 1)[buffer.rank][span]
        last = round_ == len(self._rounds) - 1
        stays = last and self._keep and self._in_place
        # A sum may overwrite only those parts that its first addition has read.
        if stays and self._tensor.dim() == 1 and any(part is own for part in parts[:2]):
            total = cast(Tensor, own)
        else:
            total = slot if self._place == HOST else torch.empty_like(slot, device=self._place)
        combine(parts, self._op, out=total, ranks=buffer.world_size if last else 1)
        if total is not slot:
            buffer.put_result(total, slot, temporary=total is not own)
        if stays and total is not own:
            write_chunk(self._tensor, start + span.start, total)

    def _copy_out(self, chunk: int) -> None:
        if not self._keep or chunk not in self._chunks:
            return
        start, length = self._chunks[chunk]
        slots = self._buffer.slots(PREVIOUS, self._tensor.dtype, len(self._rounds))
        for task in self._rounds[-1]:
            if not (task.worker == self._buffer.rank and self._in_place):
                span = task.span(length)
                self._buffer.take(self._tensor, start + span.start, slots[task.worker][span])

    def _own_part(self, start: int, length: int) -> Tensor:
        if self._tensor.dim() == 1:
            return self._tensor[start : start + length]
        return copy_of_chunk(self._tensor, start, length, self._tensor.device)
