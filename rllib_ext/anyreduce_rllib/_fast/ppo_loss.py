"""PPO's loss, with no wait for the GPU, and with its metrics computed only if they are read."""

import functools
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from ray.rllib.algorithms.ppo import ppo
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.learner import ENTROPY_KEY, POLICY_LOSS_KEY, VF_LOSS_KEY
from ray.rllib.utils.torch_utils import explained_variance
from torch import Tensor

from anyreduce._adapter import Stock
from anyreduce_rllib._fast import distributions
from anyreduce_rllib._fast.batches import to_host
from anyreduce_rllib._fast.known import is_stock
from anyreduce_rllib._fast.metrics import Recorder, log_later
from anyreduce_rllib._fast.paths import ACTIVE, require_alike

LOGITS = Columns.ACTION_DIST_INPUTS
METRICS = (
    POLICY_LOSS_KEY,
    VF_LOSS_KEY,
    ppo.LEARNER_RESULTS_VF_LOSS_UNCLIPPED_KEY,
    ppo.LEARNER_RESULTS_VF_EXPLAINED_VAR_KEY,
    ENTROPY_KEY,
    ppo.LEARNER_RESULTS_KL_KEY,
)


class Terms(NamedTuple):
    """What a module's loss is made of at present."""

    config: Any
    classes: tuple[Any, Any]  # Of the distributions for training and for exploration.
    entropy_coeff: float | Tensor  # A schedule's is a tensor.
    kl_coeff: Tensor | None

    @classmethod
    def of(cls, learner: Any, module_id: str, config: Any) -> "Terms":
        module = learner.module[module_id].unwrapped()
        return cls(
            config,
            (module.get_train_action_dist_cls(), module.get_exploration_action_dist_cls()),
            learner.entropy_coeff_schedulers_per_module[module_id].get_current_value(),
            learner.curr_kl_coeffs_per_module[module_id] if config.use_kl_loss else None,
        )

    @property
    def has_entropy(self) -> bool:
        return isinstance(self.entropy_coeff, Tensor) or self.entropy_coeff != 0

    def case(self, batch: Any) -> Hashable:
        """Return what a proof must have covered, or None if these terms are unknown."""
        mask = batch.get(Columns.LOSS_MASK)
        if not all(map(is_stock, self.classes)) or (mask is not None and mask.dtype != torch.bool):
            return None
        switches = self.config.use_critic, self.kl_coeff is None, self.has_entropy
        return *(each.__name__ for each in self.classes), switches, frozenset(batch)

    def own_distribution(self, *logits: Tensor) -> Any:
        """Return our class for both distributions, or None."""
        current, earlier = map(distributions.in_place_of, self.classes, logits)
        return current if current is earlier else None


class Loss:
    """One module's loss for one minibatch. Without a critic, `values` is None."""

    def __init__(self, terms: Terms, batch: Any, logits: Tensor, values: Any) -> None:
        self._terms, self._values, clip = terms, values, terms.config.clip_param
        self._mask, self._actions = batch.get(Columns.LOSS_MASK), batch[Columns.ACTIONS]
        self._targets, advantages = batch[Columns.VALUE_TARGETS], batch[Columns.ADVANTAGES]
        own = terms.own_distribution(logits, batch[LOGITS])
        current, earlier = (own or each.from_logits for each in terms.classes)
        self._current = current(logits)
        self._earlier: Any = None if terms.kl_coeff is None else earlier(batch[LOGITS])
        ratio = (self._current.logp(self._actions) - batch[Columns.ACTION_LOGP]).exp()
        self._gains = advantages * ratio
        self._clipped_gains = advantages * ratio.clamp(1 - clip, 1 + clip)
        self._errors: Any = None if values is None else values - self._targets

    def total(self) -> Tensor:
        terms, rows = self._terms, -torch.min(self._gains, self._clipped_gains)
        if self._errors is not None:
            rows = rows + terms.config.vf_loss_coeff * self._clipped_squares()
        if terms.has_entropy:
            rows = rows - terms.entropy_coeff * self._current.entropy()
        total = self._mean(rows)
        return total if terms.kl_coeff is None else total + terms.kl_coeff * self._mean_kl()

    def backward(self) -> tuple[Tensor, Tensor | None]:
        """Return the total's gradients for the logits and the values, without autograd."""
        terms, config = self._terms, self._terms.config
        kept = torch.ones_like(self._gains) if self._mask is None else self._mask
        weights = (kept.to(self._gains.dtype) / kept.sum()).unsqueeze(-1)
        unclipped = self._gains * (self._gains <= self._clipped_gains)
        of_logits = self._current.backward(
            self._actions,
            self._earlier,
            logp=-weights * unclipped.unsqueeze(-1),
            entropy=-terms.entropy_coeff * weights if terms.has_entropy else None,
            kl=None if terms.kl_coeff is None else terms.kl_coeff * weights,
        )
        if self._errors is None:
            return of_logits, None
        errors = self._errors * (self._errors.square() <= config.vf_clip_param)
        return of_logits, 2 * config.vf_loss_coeff * weights * errors.unsqueeze(-1)

    @torch.no_grad()
    def metrics(self) -> dict[str, Tensor]:
        zero, has_critic = self._gains.new_zeros((), dtype=torch.float32), self._errors is not None
        found: tuple[Any, ...] = (
            -self._mean(torch.min(self._gains, self._clipped_gains)),
            self._mean(self._clipped_squares()) if has_critic else zero,
            self._mean(self._errors.square()) if has_critic else zero,
            explained_variance(self._targets, self._values if has_critic else zero),
            self._mean(self._current.entropy()),
            zero if self._earlier is None else self._mean_kl(),
        )
        return dict(zip(METRICS, found, strict=True))

    def _clipped_squares(self) -> Any:
        return self._errors.square().clamp(0, self._terms.config.vf_clip_param)

    def _mean_kl(self) -> Tensor:
        return self._mean(self._earlier.kl(self._current))

    def _mean(self, rows: Tensor) -> Tensor:
        """Stock picks the rows by indexing, for which the host must wait to learn their number."""
        if (mask := self._mask) is None:
            return rows.mean()
        kept: Tensor = mask.reshape(*mask.shape, *[1] * (rows.ndim - mask.ndim))
        return torch.where(kept, rows, 0).sum() / kept.sum()


def compute_loss_for_module(
    stock: Stock, learner: Any, *, module_id: str, config: Any, batch: Any, fwd_out: Any
) -> Any:
    if paths := ACTIVE.get():
        terms = Terms.of(learner, module_id, config)
        prove = functools.partial(_prove, stock, terms, batch, fwd_out[LOGITS])
        if (case := terms.case(batch)) and paths.allows("ppo_loss", [(module_id, case)], prove):
            module, values = learner.module[module_id].unwrapped(), None
            if config.use_critic:
                values = module.compute_values(batch, embeddings=fwd_out.get(Columns.EMBEDDINGS))
            loss = Loss(terms, batch, fwd_out[LOGITS], values)
            log_later(
                learner.metrics,
                tuple((module_id, name) for name in METRICS),
                lambda: learner.metrics.log_dict(to_host(loss.metrics()), key=module_id, window=1),
            )
            return loss.total()
    return stock(learner, module_id=module_id, config=config, batch=batch, fwd_out=fwd_out)


def near(real: Tensor, spread: float) -> Tensor:
    """Return other values, for a proof. In a first minibatch, nothing has moved or is clipped."""
    waves = torch.arange(real.numel(), device=real.device).sin().view(real.shape)
    return real.detach() + spread * waves.to(real.dtype)


def spread_of_values(config: Any) -> float:
    return float(2 * min(config.vf_clip_param, 100) ** 0.5)


def _prove(stock: Stock, terms: Terms, batch: Any, real_logits: Tensor) -> None:
    """Compare the loss, its gradients and its metrics on made-up outputs, so no module is run."""
    logits = near(real_logits, 0.3).requires_grad_()
    values = near(batch[Columns.VALUE_TARGETS], spread_of_values(terms.config)).requires_grad_()

    def gradients(total: Tensor) -> Any:
        # Those of a mean are small enough to pass for rounding.
        return torch.autograd.grad(total * values.numel(), [logits, values], allow_unused=True)

    def ours() -> Any:
        loss, logged = (
            Loss(terms, batch, logits, values if terms.config.use_critic else None),
            Recorder(),
        )
        logged.log_dict(loss.metrics(), key="", window=1)
        return (total := loss.total()), gradients(total), logged

    def stocks() -> Any:
        module: Any = SimpleNamespace(
            unwrapped=lambda: module,
            get_train_action_dist_cls=lambda: terms.classes[0],
            get_exploration_action_dist_cls=lambda: terms.classes[1],
            compute_values=lambda *_, **__: values,
        )
        schedule = SimpleNamespace(get_current_value=lambda: terms.entropy_coeff)
        learner = SimpleNamespace(
            module={"": module},
            entropy_coeff_schedulers_per_module={"": schedule},
            curr_kl_coeffs_per_module={"": terms.kl_coeff},
            metrics=Recorder(),
        )
        total = stock(
            learner, module_id="", config=terms.config, batch=batch, fwd_out={LOGITS: logits}
        )
        return total, gradients(total), learner.metrics

    with torch.enable_grad():
        require_alike(ours, stocks)
