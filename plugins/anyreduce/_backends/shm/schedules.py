"""The schedule of each `reduction` option: which rank sums which share of whose values."""

import math
from collections.abc import Sequence
from typing import NamedTuple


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
