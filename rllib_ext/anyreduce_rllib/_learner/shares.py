"""Weighs each learner by its share of a module's samples, so that all samples count alike.

A learner with none borrows rows, with a weight of zero. So every learner runs the user's code on
the same modules, and makes the same collectives.
"""

import io
from collections.abc import Collection, Mapping
from typing import Any

import torch
from ray.rllib.core.columns import Columns

from anyreduce._adapter import Backend, broadcast_object


class Shares:
    """How many samples each learner has for each module, in one update.

    A learner draws minibatches of one size from a shard of any size. So it is the shard that is
    counted. Offline data comes as a stream, and there each minibatch is.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._shard: dict[str, int] | None = None
        self._by_module: dict[str, list[int]] = {}
        self._is_gathered = False

    def count_shard(self, batches: Mapping[str, Any]) -> None:
        self._shard = _count(batches)

    def gather(self, module_ids: Collection[str], minibatch: Mapping[str, Any]) -> bool:
        """All learners call this before each minibatch. Return whether the shares are new."""
        if self._is_gathered:
            return False
        self._is_gathered = self._shard is not None
        own, names = _count(minibatch) if self._shard is None else self._shard, sorted(module_ids)
        counts = torch.tensor([own.get(name, 0) for name in names], device="cpu")
        table = counts.new_empty(self._backend.world_size, len(names))
        self._backend.all_gather(table.unbind(), counts)
        rows = zip(names, table.t().tolist(), strict=True)
        self._by_module = {name: samples for name, samples in rows if any(samples)}
        return True

    def with_data(self) -> Collection[str]:
        """Return the modules that any learner has samples for."""
        return self._by_module.keys()

    def fractions(self, module_id: str) -> list[float]:
        """Return each learner's share. What belongs to no module with data goes by all samples."""
        samples = (
            self._by_module.get(module_id)
            or [sum(each) for each in zip(*self._by_module.values(), strict=True)]
            or [1] * self._backend.world_size
        )
        return [each / sum(samples) for each in samples]

    def weight(self, module_id: str) -> float:
        """Return the factor that turns a mean over the learners into one over the samples."""
        fractions = self.fractions(module_id)
        return 1 if len(set(fractions)) == 1 else fractions[self._backend.rank] * len(fractions)

    def first_with_data(self, module_id: str) -> int:
        return next(rank for rank, fraction in enumerate(self.fractions(module_id)) if fraction)

    def borrow(self, minibatch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        """Return rows of each module that only others have data for. All learners call this."""
        borrowed = {}
        for name, samples in self._by_module.items():
            if not all(samples):
                rows = _lend(self._backend, minibatch.get(name), self.first_with_data(name), device)
                if not samples[self._backend.rank]:
                    borrowed[name] = rows
        return borrowed


def _lend(backend: Backend, rows: Any, source: int, device: torch.device) -> Any:
    """Return the `rows` of learner `source`, on this learner's device."""
    file = io.BytesIO()
    if backend.rank == source:
        torch.save(rows, file)
    data = broadcast_object(backend, file.getvalue(), source)
    if backend.rank == source:
        return rows

    def place(storage: Any, where: str) -> Any:
        return storage if where == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def _count(batches: Mapping[str, Any]) -> dict[str, int]:
    """Leave out what the loss leaves out: padding, and the step that PPO adds to each episode."""
    return {
        module_id: int(batch[Columns.LOSS_MASK].sum()) if Columns.LOSS_MASK in batch else len(batch)
        for module_id, batch in batches.items()
    }
