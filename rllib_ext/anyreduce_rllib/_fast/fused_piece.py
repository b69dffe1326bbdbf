"""FusedPiece, the base of connector pieces that stand in for a run of stock's."""

import abc
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from anyreduce_rllib._fast.batches import Batch, map_leaves
from anyreduce_rllib._fast.paths import FastPaths, Path, require_alike


class Step(NamedTuple):
    """What a piece is given besides the batch, under RLlib's names."""

    rl_module: Any
    episodes: list[Any]
    explore: bool | None
    shared_data: dict[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Step":
        return cls(
            given["rl_module"], given["episodes"], given.get("explore"), given["shared_data"]
        )

    @property
    def is_single_agent(self) -> bool:
        return isinstance(self.episodes[0], SingleAgentEpisode)


class FusedPiece(abc.ABC):
    """Takes the place of a run of stock's pieces.

    Attributes:
        path: Its name in the results.
        replaces: The names of the pieces' classes.
    """

    path: ClassVar[Path]
    replaces: ClassVar[str]

    def __init__(self, paths: FastPaths, pieces: Sequence[Any], otherwise: Sequence[Any]) -> None:
        self._paths, self._pieces, self._otherwise = paths, pieces, otherwise
        self._key = tuple(pieces)

    @abc.abstractmethod
    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        """Return what a proof must have covered for this call, or nothing to step aside."""

    @abc.abstractmethod
    def run(self, batch: Batch, step: Step) -> Batch: ...

    def __call__(self, *, batch: Batch, **given: Any) -> Batch:
        return self.apply(batch, Step.of(given))

    def apply(self, batch: Batch, step: Step) -> Batch:
        cases = step.episodes and self.cases(batch, step)
        if cases and self._paths.allows(self.path, cases, lambda: self._prove(batch, step)):
            return self.run(batch, step)
        return run_each(self._otherwise, batch, step)

    def _prove(self, batch: Batch, step: Step) -> None:
        ours, stocks = (step._replace(shared_data=dict(step.shared_data)) for _ in range(2))
        first, second = (map_leaves(lambda leaf: leaf, batch) for _ in range(2))
        require_alike(
            lambda: self.run(first, ours),
            lambda: run_each(self._pieces, second, stocks),
            draws_on=self._paths.device,
        )
        np.testing.assert_equal(ours.shared_data, stocks.shared_data)


def run_each(pieces: Sequence[Any], batch: Batch, step: Step) -> Batch:
    for piece in pieces:
        batch = piece(batch=batch, **step._asdict())
    return batch
