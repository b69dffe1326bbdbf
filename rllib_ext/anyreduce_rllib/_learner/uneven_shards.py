"""All that Rays before 2.61 need, for learners with uneven shards to take the same minibatches.

Each learner takes as many as the one with the most, also if it has no data.
"""

import enum
import math
from collections.abc import Callable
from typing import Any

import torch
from ray.rllib.policy.sample_batch import SampleBatch

from anyreduce._adapter import Backend, Stock
from anyreduce_rllib._compat import AGREES_ON_UPDATES
from anyreduce_rllib._stored_state import warn_once


class _Next(enum.IntEnum):
    """A learner's vote on what to do next. The lowest vote wins."""

    RETURN = 0
    FINISH = 1
    TRAIN = 2


class UnevenShards:
    """The learners' votes in one update."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._needed = backend, backend.world_size > 1 and not AGREES_ON_UPDATES
        self._agreed = _Next.TRAIN

    def most_minibatches(self, own: int) -> int:
        if self._vote(_Next.TRAIN) != _Next.TRAIN:
            return own
        most = torch.tensor(own, device="cpu")
        self._backend.all_reduce(most, "max")
        return int(most)

    def may_train(self) -> bool:
        """Vote before each minibatch, since a stream of offline data may end early for one."""
        if self._vote(_Next.TRAIN) == _Next.TRAIN:
            return True
        warn_once(
            "Another learner has run out of minibatches, so this one leaves out the rest of its "
            "own. Newer releases of Ray even them out."
        )
        return False

    def may_finish(self) -> bool:
        """Vote after the last minibatch. Return False if a learner has skipped the update."""
        if self._vote(_Next.FINISH) == _Next.RETURN:
            return False
        self._agreed = _Next.TRAIN
        return True

    def end_update(self) -> None:
        self._vote(_Next.RETURN)

    def _vote(self, own: _Next) -> _Next:
        # A learner that has voted for less is not there for another vote.
        if self._needed and self._agreed == _Next.TRAIN:
            votes = torch.tensor(int(own), device="cpu")
            self._backend.all_reduce(votes, "min")
            self._agreed = _Next(int(votes))
        return self._agreed


class NeverEmpty(dict[str, Any]):
    """Keeps Ray 2.43 to 2.60 from leaving an update that the other learners are in."""

    def __bool__(self) -> bool:
        return True

    def values(self) -> Any:
        """Ray 2.43 looks at the first, to see whether the batch holds tensors."""
        return super().values() or [SampleBatch(obs=torch.empty(0))]


def init_iterator(stock: Stock, iterator: object, batch: Any, **options: Any) -> None:
    agree: Callable[[int], int] | None = vars(batch).pop("_anyreduce_agree", None)
    if agree:
        # The driver's number takes each module's samples to be spread evenly.
        size, epochs = options["minibatch_size"], options["num_epochs"]
        needed = [_to_cover(each, size, epochs) for each in batch.policy_batches.values()]
        options["num_total_minibatches"] = agree(max([1, *needed]))
    stock(iterator, batch, **options)


def _to_cover(batch: SampleBatch, size: int, epochs: int) -> int:
    if not batch._slice_seq_lens_in_B:
        return math.ceil(epochs * len(batch) / size)
    sequences = len(batch[SampleBatch.SEQ_LENS])
    return math.ceil(epochs * sequences / max(int(sequences * size / len(batch)), 1))
