"""Spares a minibatch the kernels and copies of stock's metrics, and drops stray TD errors."""

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import TD_ERROR_KEY
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor

from anyreduce._adapter import Stock
from anyreduce_rllib._compat import CAN_LOG_LATER, STATS
from anyreduce_rllib._settings import CALLER_OPTED_IN


class MetricHooks(TorchLearner):
    """Logs once for an update what stock logs for each minibatch, and then sums or overwrites."""

    _anyreduce_last_minibatch: Mapping[str, Any] = {}
    _anyreduce_sums: "_Sums | None" = None

    def before_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        self._anyreduce_last_minibatch = {}
        self._anyreduce_sums = _Sums(self.metrics) if CAN_LOG_LATER else None
        super().before_gradient_based_update(timesteps=timesteps)

    def _compute_off_policyness(self, batch: Any) -> None:
        if self._anyreduce_sums is None:
            super()._compute_off_policyness(batch)  # type: ignore[no-untyped-call]
        else:
            self._anyreduce_last_minibatch = {**self._anyreduce_last_minibatch, **batch}

    def _log_steps_trained_metrics(self, batch: Any) -> None:
        stand_in: Any = self if self._anyreduce_sums is None else _With(self, self._anyreduce_sums)
        TorchLearner._log_steps_trained_metrics(stand_in, batch)

    def _anyreduce_log_the_rest(self) -> None:
        """Called after the last minibatch, before any hook of the user's."""
        sums, last = self._anyreduce_sums, self._anyreduce_last_minibatch
        self._anyreduce_sums, self._anyreduce_last_minibatch = None, {}
        if sums is not None:
            sums.flush()
            super()._compute_off_policyness(last)  # type: ignore[no-untyped-call]


class _Sums:
    """A MetricsLogger's log_value(), which holds back sums until `flush`."""

    def __init__(self, metrics: MetricsLogger) -> None:
        self._metrics = metrics
        self._held: dict[Any, tuple[Any, dict[str, Any]]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._metrics, name)

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        if options.get("reduce") in ("sum", "lifetime_sum") and "window" not in options:
            self._held[key] = self._held.get(key, (0,))[0] + value, options
        else:
            self._metrics.log_value(key, value, **options)

    def flush(self) -> None:
        for key, (total, options) in self._held.items():
            self._metrics.log_value(key, total, **options)


class _With:
    """A Learner with other `metrics`. APPO's threads share the real attribute."""

    def __init__(self, learner: TorchLearner, metrics: _Sums) -> None:
        self._learner, self.metrics = learner, metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)


def explained_variance(stock: Stock, y: Tensor, pred: Tensor) -> Any:
    """Stock copies its lower limit to the GPU, which is a wait."""
    if not CALLER_OPTED_IN.get():
        return stock(y, pred)
    with torch.no_grad():
        y = y.squeeze()
        unexplained = (y - pred.squeeze()).var(dim=0) / (y.var(dim=0) + SMALL_NUMBER)
        return (1 - unexplained).clamp(min=-1).reshape(-1)[0]


def fetch_scalars(*tables: dict[Any, Any]) -> None:
    """Move the tables' scalar tensors to the host, by one copy for each device and dtype."""
    alike = collections.defaultdict(list)
    for table in tables:
        for key, value in table.items():
            if isinstance(value, torch.Tensor) and value.ndim == 0 and not value.is_cpu:
                alike[value.device, value.dtype].append((table, key))
    for places in alike.values():
        fetched = torch.stack([table[key].detach() for table, key in places]).cpu()
        for (table, key), scalar in zip(places, fetched, strict=True):
            table[key] = scalar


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
