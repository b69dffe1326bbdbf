"""Lends rows of a module to the learners that have none.

So every learner runs the user's code on the same modules, and makes the same collectives. The
borrowed rows have a weight of zero.
"""

import contextlib
import io
from collections.abc import Collection, Iterator
from typing import Any

import torch

from anyreduce._adapter import Backend, broadcast_object


def lend(backend: Backend, rows: Any, source: int, device: torch.device) -> Any:
    """Return the `rows` of learner `source`, on this learner's device. All learners call this."""
    file = io.BytesIO()
    if backend.rank == source:
        torch.save(rows, file)
    data = broadcast_object(backend, file.getvalue(), source)
    if backend.rank == source:
        return rows

    def place(storage: Any, where: str) -> Any:
        return storage if where == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


@contextlib.contextmanager
def discarding_metrics(learner: Any, module_ids: Collection[str]) -> Iterator[None]:
    """Forget what the block logs for these modules. DQN would take its TD errors for new ones."""
    stats = learner.metrics.stats
    kept = {module_id: stats.pop(module_id) for module_id in module_ids if module_id in stats}
    try:
        yield
    finally:
        for module_id in module_ids:
            stats.pop(module_id, None)
        stats.update(kept)
