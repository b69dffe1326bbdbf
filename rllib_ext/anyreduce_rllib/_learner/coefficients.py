"""Syncs and saves what Learners adapt outside their RLModules. In stock, each keeps its own."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from ray.rllib.algorithms.ppo.ppo import LEARNER_RESULTS_KL_KEY
from torch import Tensor

from anyreduce._adapter import Backend, gather_objects
from anyreduce_rllib._shares import Shares

# Attributes of a Learner, each with a tensor for each module. The names are in users' checkpoints.
_KL_COEFFICIENTS = "curr_kl_coeffs_per_module"  # PPO and APPO
_LOG_ALPHAS = "curr_log_alpha"  # SAC and CQL
_ADVANTAGE_NORMS = "moving_avg_sqd_adv_norms_per_module"  # MARWIL
_STARTS_AT = {
    _KL_COEFFICIENTS: "kl_coeff",
    _LOG_ALPHAS: "initial_alpha",
    _ADVANTAGE_NORMS: "moving_average_sqd_adv_norm_start",
}
# Attributes of DreamerV3's actor.
_PERCENTILES = ("ema_value_target_pct5", "ema_value_target_pct95")

Saved = dict[str, dict[str, Any]]


def average_running_means(learner: Any, backend: Backend, shares: Shares) -> None:
    for module_id in shares.with_data():
        for running_mean in _running_means(learner, module_id):
            backend.all_reduce(running_mean.data.mul_(shares.weight(module_id)), "mean")


def average_kl(learner: Any, backend: Backend, shares: Shares, module_ids: list[str]) -> None:
    """Average the KL metric, so that every learner adapts its coefficient to the whole batch."""
    if not hasattr(learner, _KL_COEFFICIENTS):
        return
    keys = [(module_id, LEARNER_RESULTS_KL_KEY) for module_id in module_ids]
    own = {key: _number(learner.metrics.peek(key)) for key in keys if key in learner.metrics}
    everyone = gather_objects(backend, own)
    for key in keys:
        weighted = zip(shares.fractions(key[0]), everyone, strict=True)
        if parts := [fraction * kl[key] for fraction, kl in weighted if fraction and key in kl]:
            learner.metrics.log_value(key, sum(parts), window=1)


def share_kl_coefficients(learner: Any, backend: Backend, shares: Shares) -> None:
    """Copy each from a learner that had data for it, since the others may skip adapting theirs."""
    if hasattr(learner, _KL_COEFFICIENTS):
        for rank, saved in enumerate(gather_objects(backend, _save(learner, _KL_COEFFICIENTS))):
            entries = saved[_KL_COEFFICIENTS].items()
            its = {name: entry for name, entry in entries if shares.first_with_data(name) == rank}
            load(learner, {_KL_COEFFICIENTS: its})


def train_the_alpha_in_use(learner: Any, module_id: str) -> None:
    """Give the loss the optimizer's alpha. SAC's add_module() makes a separate one for each."""
    optimizer = dict(learner.get_optimizers_for_module(module_id)).get("alpha")
    if optimizer and hasattr(learner, _LOG_ALPHAS):
        getattr(learner, _LOG_ALPHAS)[module_id] = optimizer.param_groups[0]["params"][0]


def make_removable(learner: Any, module_id: str) -> None:
    """Create the entries that APPO and IMPALA delete, which exist only after training."""
    for name in (_KL_COEFFICIENTS, "entropy_coeff_schedulers_per_module"):
        if hasattr(learner, name):
            getattr(learner, name)[module_id]


def save(learner: Any) -> Saved:
    return _save(learner, *_STARTS_AT)


def reset(learner: Any, optimizers: Mapping[str, Any]) -> None:
    """Start afresh the values of the modules of these saved optimizers. A state may lack some."""
    module_ids = {saved.get("module_id") for saved in optimizers.values()}
    for values in (getattr(learner, name) for name in _STARTS_AT if hasattr(learner, name)):
        for module_id in module_ids & values.keys():
            values[module_id].data.copy_(values.default_factory(module_id))


def load(learner: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Restore saved values, but not where their setting has changed, as under PBT."""
    for name in saved.keys() & _STARTS_AT.keys():
        for module_id, entry in saved[name].items():
            if not hasattr(learner, name) or module_id not in learner.module:
                continue
            if entry["setting"] == _setting(learner, name, module_id):
                tensor = getattr(learner, name)[module_id]
                tensor.data.copy_(torch.tensor(entry["value"], dtype=tensor.dtype, device="cpu"))


def _save(learner: Any, *names: str) -> Saved:
    return {
        name: {
            module_id: {"value": tensor.tolist(), "setting": _setting(learner, name, module_id)}
            for module_id, tensor in list(getattr(learner, name).items())
        }
        for name in names
        if hasattr(learner, name)
    }


def _setting(learner: Any, name: str, module_id: str) -> Any:
    return getattr(learner.config.get_config_for_module(module_id), _STARTS_AT[name], None)


def _running_means(learner: Any, module_id: str) -> Iterator[Tensor]:
    if hasattr(learner, _ADVANTAGE_NORMS):
        yield getattr(learner, _ADVANTAGE_NORMS)[module_id]
    actor = getattr(learner.module[module_id], "actor", None)
    yield from (getattr(actor, name) for name in _PERCENTILES if hasattr(actor, name))


def _number(metric: Any) -> float:
    return float(metric.detach() if isinstance(metric, Tensor) else metric)
