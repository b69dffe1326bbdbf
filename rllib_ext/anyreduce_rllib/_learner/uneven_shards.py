"""Keeps learners with uneven shards in step, on Rays that do not agree on an update beforehand."""

import enum

import torch

from anyreduce._adapter import Backend, log


class _Next(enum.IntEnum):
    """A learner's vote on what to do next. The lowest vote wins."""

    RETURN = 0
    FINISH = 1
    TRAIN = 2


class UnevenShards:
    def __init__(self, backend: Backend, *, needed: bool) -> None:
        self._backend, self._needed = backend, needed
        self._agreed = _Next.TRAIN
        self._warned = False

    def most_minibatches(self, own: int) -> int:
        if not self._needed or self._vote(_Next.TRAIN) != _Next.TRAIN:
            return own
        most = torch.tensor(own, device="cpu")
        self._backend.all_reduce(most, "max")
        return int(most)

    def may_train(self) -> bool:
        """Vote before each minibatch, since a stream of offline data may end early for one."""
        if not self._needed or self._vote(_Next.TRAIN) == _Next.TRAIN:
            return True
        if not self._warned:
            self._warned = True
            log.warning(
                "Another learner has run out of minibatches, so this one leaves out the rest of "
                "its own. Newer releases of Ray even them out."
            )
        return False

    def may_finish(self) -> bool:
        """Vote after the last minibatch. Return False if a learner has skipped the update."""
        if self._needed and self._vote(_Next.FINISH) == _Next.RETURN:
            return False
        self._agreed = _Next.TRAIN
        return True

    def end_update(self) -> None:
        if self._needed:
            self._vote(_Next.RETURN)
            self._agreed = _Next.TRAIN

    def _vote(self, own: _Next) -> _Next:
        # A learner that has voted for less is not there for another vote.
        if self._agreed == _Next.TRAIN:
            votes = torch.tensor(int(own), device="cpu")
            self._backend.all_reduce(votes, "min")
            self._agreed = _Next(int(votes))
        return self._agreed
