"""The gradients of a PPO minibatch without autograd, for a stock Learner and stock modules."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from anyreduce._adapter import replace
from anyreduce_rllib._compat import CAN_LOG_LATER, UPDATE_METHODS
from anyreduce_rllib._fast.batches import to_host
from anyreduce_rllib._fast.known import is_overridden, is_stock
from anyreduce_rllib._fast.metrics import Recorder, log_later
from anyreduce_rllib._fast.mlp import Gradients, Mlp, mlp_of
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths, require_alike
from anyreduce_rllib._fast.ppo_loss import LOGITS, METRICS, Loss, Terms, near, spread_of_values

# Those that would not be called, or would miss the outputs and the losses.
_SKIPPED = "_update _uncompiled_update compute_losses compute_loss_for_module compute_gradients"
_TOTAL = Learner.TOTAL_LOSS_KEY

Parts = dict[str, tuple[Mlp, Terms]]


def compute_gradients(learner: Any, batch: Mapping[str, Any]) -> Gradients | None:
    """Return what stock's forward pass, loss and backward pass would, or None to step aside."""
    if not ((paths := ACTIVE.get()) and (parts := _parts_of(paths, learner, batch))):
        return None
    cases = [(mlp.case, terms.case(batch[name])) for name, (mlp, terms) in parts.items()]
    if not paths.allows("mlp_training", cases, lambda: _prove(learner, parts, batch)):
        return None
    gradients = _compute(learner, parts, batch)
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    return gradients


def _parts_of(paths: FastPaths, learner: Any, batch: Mapping[str, Any]) -> Parts | None:
    if learner not in paths.plans:
        paths.plans[learner] = _is_known(learner)
    if not paths.plans[learner] or torch.is_anomaly_enabled():
        return None
    parts = {}
    for module_id, rows in batch.items():
        if (mlp := mlp_of(paths, learner.module[module_id])) is None:
            return None
        terms = Terms.of(learner, module_id, learner.config.get_config_for_module(module_id))
        if not (terms.case(rows) and terms.own_distribution(rows[LOGITS], rows[LOGITS])):
            return None
        parts[module_id] = mlp, terms
    return parts


def _is_known(learner: Any) -> bool:
    if not (CAN_LOG_LATER and issubclass(type(learner), PPOTorchLearner)):
        return False
    if learner._grad_scalers is not None or learner.config.torch_compile_learner:
        return False
    everyones = [each for module in learner.module.values() for each in module.parameters()]
    return (
        not is_overridden(type(learner), *_SKIPPED.split(), *UPDATE_METHODS)
        and not vars(learner).keys() & _SKIPPED.split()
        and is_stock(learner.module, "forward_train", "_forward_train")
        and len(everyones) == len(set(everyones))
        and any(each.requires_grad for each in everyones)
        and not any(each._backward_hooks or each._post_accumulate_grad_hooks for each in everyones)
    )


@torch.no_grad()
def _compute(learner: Any, parts: Parts, batch: Mapping[str, Any]) -> Gradients:
    gradients: Gradients = {}
    for module_id, (mlp, terms) in parts.items():
        logits, values, kept = mlp.forward(batch[module_id][Columns.OBS])
        loss = Loss(terms, batch[module_id], logits, values if terms.config.use_critic else None)
        gradients |= mlp.backward(kept, *loss.backward())
        keys = tuple((module_id, name) for name in (*METRICS, _TOTAL))
        log_later(learner.metrics, keys, functools.partial(_log, learner.metrics, module_id, loss))
    return {parameter: gradients.get(parameter) for parameter in learner._params}


@torch.no_grad()
def _log(metrics: Any, module_id: str, loss: Loss) -> None:
    metrics.log_dict(to_host(loss.metrics() | {_TOTAL: loss.total()}), key=module_id, window=1)


def _prove(learner: Any, parts: Parts, batch: Mapping[str, Any]) -> None:
    """Compare with stock's whole step, up to where it would change the weights."""
    moved = {module_id: {**rows} for module_id, rows in batch.items()}
    for module_id, rows in moved.items():
        spreads = {LOGITS: 0.3, Columns.ACTION_LOGP: 0.5}
        spreads[Columns.VALUE_TARGETS] = spread_of_values(parts[module_id][1].config)
        rows |= {name: near(rows[name], spread) for name, spread in spreads.items()}

    def stocks() -> Any:
        found: Gradients = {}
        with (
            replace(learner, "compute_losses", functools.partial(Learner.compute_losses, learner)),
            replace(learner, "postprocess_gradients", lambda gradients: gradients),
            replace(learner, "apply_gradients", found.update),
            replace(learner, "_compute_off_policyness", lambda _: None),
        ):
            _, losses, _ = TorchLearner._uncompiled_update(learner, moved)
        for module_id, loss in losses.items():
            learner.metrics.log_value((module_id, _TOTAL), loss, window=1)
        return found

    def outcome(compute: Callable[[], Gradients]) -> Any:
        with replace(learner, "metrics", logged := Recorder()):
            gradients = compute()
        return to_host(dict(logged)), [None if g is None else _sized(g) for g in gradients.values()]

    ours = functools.partial(_compute, learner, parts, moved)
    require_alike(lambda: outcome(ours), lambda: outcome(stocks))


def _sized(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return it scaled, and its size. Its own entries may be small enough to pass for rounding."""
    size = gradient.abs().max()
    return gradient / (10 * size + 0.01), size
