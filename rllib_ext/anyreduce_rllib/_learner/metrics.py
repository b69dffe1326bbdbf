"""Spares a minibatch the kernels and copies of stock's metrics. The values stay stock's."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ray.rllib.algorithms.marwil.torch import marwil_torch_learner
from ray.rllib.algorithms.ppo.torch import ppo_torch_learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor

from anyreduce._adapter import Stock, patch, require_attributes

require_attributes(TorchLearner, "_compute_off_policyness", "_log_steps_trained_metrics")

# Older Rays take tensors as metrics only during a minibatch.
CAN_LOG_LATER = not hasattr(MetricsLogger, "tensors_to_numpy")
_is_ours = contextvars.ContextVar("is_ours", default=False)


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


@contextlib.contextmanager
def in_our_minibatch() -> Iterator[None]:
    earlier = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(earlier)


def keep_explained_variance_on_the_device() -> None:
    @patch(ppo_torch_learner, "explained_variance")
    @patch(marwil_torch_learner, "explained_variance")
    def explained_variance(stock: Stock, y: Tensor, pred: Tensor) -> Any:
        """Stock copies its lower limit to the GPU, which is a wait."""
        if not _is_ours.get():
            return stock(y, pred)
        with torch.no_grad():
            y = y.squeeze()
            unexplained = (y - pred.squeeze()).var(dim=0) / (y.var(dim=0) + SMALL_NUMBER)
            return (1 - unexplained).clamp(min=-1).reshape(-1)[0]
