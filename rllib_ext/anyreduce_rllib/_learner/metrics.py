"""Spares stock's metrics a wait for the GPU, and drops those that must not be reported."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.utils.metrics import TD_ERROR_KEY
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor

from anyreduce._adapter import Stock
from anyreduce_rllib._compat import STATS
from anyreduce_rllib._settings import CALLER_OPTED_IN


def explained_variance(stock: Stock, y: Tensor, pred: Tensor) -> Any:
    """Stock copies its lower limit to the GPU, which is a wait."""
    if not CALLER_OPTED_IN.get():
        return stock(y, pred)
    with torch.no_grad():
        y = y.squeeze()
        unexplained = (y - pred.squeeze()).var(dim=0) / (y.var(dim=0) + SMALL_NUMBER)
        return (1 - unexplained).clamp(min=-1).reshape(-1)[0]


@contextlib.contextmanager
def discarding_metrics(learner: Any, module_ids: Collection[str]) -> Iterator[None]:
    """Forget what the block logs for these modules. DQN would take its TD errors for new ones."""
    metrics = learner.metrics  # Each read of its `stats` logs what was put off.
    kept = {name: metrics.stats.pop(name) for name in module_ids if name in metrics.stats}
    try:
        yield
    finally:
        for module_id in module_ids:
            metrics.stats.pop(module_id, None)
            if module_id in kept:
                metrics.stats[module_id] = kept[module_id]


def forget_td_errors(learner: Learner) -> None:
    """Drop those of an update that was cut short, which would be taken for the next batch's."""
    for metrics in learner.metrics.stats.values():
        if isinstance(metrics, dict):
            metrics.pop(TD_ERROR_KEY, None)


def drop_empty_td_errors(result: object) -> None:
    """Drop the lone NaN or empty list of a module with no data, on which DQN and SAC fail."""
    for metrics in result.values() if isinstance(result, dict) else ():
        errors = metrics.get(TD_ERROR_KEY) if isinstance(metrics, dict) else None
        if isinstance(errors, STATS):
            values = errors.peek()
            if isinstance(values, float) or (isinstance(values, list) and not values):
                del metrics[TD_ERROR_KEY]
