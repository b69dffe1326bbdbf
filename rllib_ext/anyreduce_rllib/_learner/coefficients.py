"""Syncs and saves what Learners adapt outside their RLModules. In stock, each keeps its own."""

from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.algorithms.ppo.ppo import LEARNER_RESULTS_KL_KEY
from torch import Tensor

from anyreduce._adapter import Backend, gather_objects
from anyreduce_rllib._learner.shares import Shares

ENTROPY_SCHEDULERS = "entropy_coeff_schedulers_per_module"
_PERCENTILES = "ema_value_target_pct5", "ema_value_target_pct95"  # Of DreamerV3's actor, or a copy.
_KL_COEFFICIENTS = "curr_kl_coeffs_per_module"
_ALPHAS, _NORMS = "curr_log_alpha", "moving_avg_sqd_adv_norms_per_module"
# Attributes with a tensor for each module, whose names are in users' checkpoints, and the setting
# at which each starts. A Learner of the user's may copy one. The table checks that stock has them.
_STARTS_AT = {
    _KL_COEFFICIENTS: "kl_coeff",
    _ALPHAS: "initial_alpha",
    _NORMS: "moving_average_sqd_adv_norm_start",
}

Saved = dict[str, dict[str, Any]]


def average_running_means(learner: Any, backend: Backend, shares: Shares) -> None:
    for module_id in shares.with_data():
        actor = getattr(learner.module[module_id], "actor", None)
        running_means = [getattr(actor, name) for name in _PERCENTILES if hasattr(actor, name)]
        if _NORMS in _adapted(learner):
            running_means.append(learner.moving_avg_sqd_adv_norms_per_module[module_id])
        for running_mean in running_means:
            backend.all_reduce(running_mean.data.mul_(shares.weight(module_id)), "mean")


def average_kl(learner: Any, backend: Backend, shares: Shares, module_ids: list[str]) -> None:
    """Average the KL metric, so that every learner adapts its coefficient to the whole batch."""
    if _KL_COEFFICIENTS not in _adapted(learner):
        return
    keys = [(module_id, LEARNER_RESULTS_KL_KEY) for module_id in module_ids]
    found = {key: learner.metrics.peek(key) for key in keys if key in learner.metrics}
    own = {key: float(kl.item() if isinstance(kl, Tensor) else kl) for key, kl in found.items()}
    everyone = gather_objects(backend, own)
    for key in keys:
        weighted = zip(shares.fractions(key[0]), everyone, strict=True)
        if parts := [fraction * kl[key] for fraction, kl in weighted if fraction and key in kl]:
            learner.metrics.log_value(key, sum(parts), window=1)


def share_kl_coefficients(learner: Any, backend: Backend, shares: Shares) -> None:
    """Copy each from a learner that had data for it, since the others may skip adapting theirs."""
    if _KL_COEFFICIENTS in _adapted(learner):
        for rank, saved in enumerate(gather_objects(backend, save(learner))):
            entries = saved[_KL_COEFFICIENTS].items()
            its = {name: entry for name, entry in entries if shares.first_with_data(name) == rank}
            load(learner, {_KL_COEFFICIENTS: its})


def train_the_alpha_in_use(learner: Any, module_id: str) -> None:
    """Give the loss the optimizer's alpha. SAC's add_module() makes a separate one for each."""
    optimizer = dict(learner.get_optimizers_for_module(module_id)).get("alpha")
    if optimizer and _ALPHAS in _adapted(learner):
        learner.curr_log_alpha[module_id] = optimizer.param_groups[0]["params"][0]


def make_removable(learner: Any, module_id: str) -> None:
    """Create the entries that APPO and IMPALA delete, which exist only after training."""
    for name in vars(learner).keys() & {_KL_COEFFICIENTS, ENTROPY_SCHEDULERS}:
        getattr(learner, name)[module_id]


def save(learner: Any) -> Saved:
    return {
        name: {
            module_id: {"value": tensor.tolist(), "setting": _setting(learner, name, module_id)}
            for module_id, tensor in list(values.items())
        }
        for name, values in _adapted(learner).items()
    }


def reset(learner: Any, optimizers: Mapping[str, Any]) -> None:
    """Start afresh the values of the modules of these saved optimizers. A state may lack some."""
    module_ids = {saved.get("module_id") for saved in optimizers.values()}
    for values in _adapted(learner).values():
        for module_id in module_ids & values.keys():
            values[module_id].data.copy_(values.default_factory(module_id))


def load(learner: Any, saved: Mapping[str, Mapping[str, Any]]) -> None:
    """Restore saved values, but not where their setting has changed, as under PBT."""
    for name, values in _adapted(learner).items():
        for module_id, entry in saved.get(name, {}).items():
            is_present = module_id in learner.module
            if is_present and entry["setting"] == _setting(learner, name, module_id):
                tensor = values[module_id]
                tensor.data.copy_(torch.tensor(entry["value"], dtype=tensor.dtype, device="cpu"))


def _adapted(learner: object) -> dict[str, Any]:
    return {name: getattr(learner, name) for name in _STARTS_AT if name in vars(learner)}


def _setting(learner: Any, name: str, module_id: str) -> Any:
    return learner.config.get_config_for_module(module_id).get(_STARTS_AT[name])
