"""Overrides TorchLearner's private methods, to call the LearnerSync."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import TD_ERROR_KEY

from anyreduce._adapter import require_attributes
from anyreduce_rllib._upstream.checkpoints import without_actor_wrappers
from anyreduce_rllib._upstream.metrics import in_our_minibatch
from anyreduce_rllib._upstream.minibatches import MinibatchHooks

require_attributes(
    TorchLearner,
    "_make_modules_ddp_if_necessary",
    "_update",
    "after_gradient_based_update",
    "distributed",
    "postprocess_gradients",
)

_UPDATE_METHODS = (
    ("update",)
    if hasattr(Learner, "update")
    else ("update_from_batch", "update_from_episodes", "update_from_iterator")
)


def optimizers_in_order(learner: Learner) -> dict[str, Any]:
    return {name: learner._named_optimizers[name] for name in sorted(learner._named_optimizers)}


def module_of_each_optimizer(learner: Learner) -> dict[str, str]:
    return learner._optimizer_name_to_module


@contextlib.contextmanager
def replacing_weights(learner: Learner) -> Iterator[None]:
    """Have the block load weights of any age, and give them a new sequence number.

    Learners and env runners ignore weights whose number is not above that of their own.
    """
    earlier, learner._weights_seq_no = learner._weights_seq_no, 0
    try:
        yield
    finally:
        learner._weights_seq_no = max(learner._weights_seq_no, earlier and earlier + 1)


def overwrite_state(learner: Learner, state: dict[str, Any]) -> None:
    """Set the state, with the sequence number that it has."""
    learner._weights_seq_no = 0
    learner.set_state(state)


def detach_from_actor(learner: Learner) -> None:
    """Make a Learner from a remote learner's checkpoint one that trains by itself."""
    # Up to release 0.2.0 the actor's class was stored, which skips any override added since.
    learner.__class__ = without_actor_wrappers(type(learner))
    if learner.distributed:
        learner.config.learners(num_learners=0)


def forget_td_errors(learner: Learner) -> None:
    """Drop those of an update that was cut short, which would be taken for the next batch's."""
    for metrics in learner.metrics.stats.values():
        if isinstance(metrics, dict):
            metrics.pop(TD_ERROR_KEY, None)


@contextlib.contextmanager
def as_if_not_distributed(learner: "LearnerHooks") -> Iterator[None]:
    """Keeps add_module() from wrapping the new module in DDP."""
    learner._anyreduce_hides_distribution = True
    try:
        yield
    finally:
        learner._anyreduce_hides_distribution = False


class LearnerHooks(MinibatchHooks):
    _anyreduce_hides_distribution = False

    @property  # type: ignore[override]
    def _device(self) -> torch.device | None:
        return self._anyreduce.group.device if "_anyreduce" in vars(self) else None

    @_device.setter
    def _device(self, stock_choice: object) -> None:
        """Ignore stock's choice, which can be the CPU when a GPU was asked for."""

    @property
    def distributed(self) -> bool:
        return not self._anyreduce_hides_distribution and super().distributed

    def _make_modules_ddp_if_necessary(self) -> None:
        self._anyreduce.share_modules()

    def _update(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        stock = super()._update

        def train(minibatch: Any) -> Any:
            return stock(minibatch, *args, **kwargs)

        with in_our_minibatch():
            outcome = self._anyreduce.update.on_minibatch(train, batch)
        outputs, losses, metrics = outcome or ({}, {}, {})
        if metrics:  # Only older Rays return any, and then wait for the GPU for each in turn.
            losses, metrics = dict(losses), dict(metrics)
            _fetch_scalars(losses, metrics)
        return outputs, losses, metrics

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        """Drop a replay buffer's episodes of removed modules. Only newer Rays call this."""
        if (episodes := training_data.episodes) and (gone := self._anyreduce.removed_modules):
            training_data.episodes = type(episodes)(
                e for e in episodes if getattr(e, "module_id", None) not in gone
            )
        return super()._make_batch_if_necessary(training_data)

    def _set_optimizer_state(self, state: Any) -> None:
        """Only passes the call on. A remote learner's checkpoint from 0.1.0 names this method."""
        super()._set_optimizer_state(state)

    def _update_module_kl_coeff(self, *args: Any, **kwargs: Any) -> None:
        """Leave alone a module that had no data. Stock would warn that its KL is not finite."""
        if not self._anyreduce.update.had_no_data(args[0] if args else kwargs["module_id"]):
            super()._update_module_kl_coeff(*args, **kwargs)  # type: ignore[misc]


@functools.cache
def has_custom_step(learner_class: type) -> bool:
    """Whether code of the user's can see a minibatch's gradients before postprocess_gradients()."""
    ours = (__name__.partition(".")[0], "ray.rllib.algorithms.", "ray.rllib.core.")
    return any(
        {"_update", "_uncompiled_update", "compute_gradients"} & vars(each).keys()
        for each in without_actor_wrappers(learner_class).__mro__
        if not each.__module__.startswith(ours)
    )


def _fetch_scalars(*tables: dict[Any, Any]) -> None:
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


def _drop_empty_td_errors(result: object) -> None:
    """Drop the lone NaN or empty list of a module with no data, on which DQN and SAC fail."""
    for metrics in result.values() if isinstance(result, dict) else ():
        errors = metrics.get(TD_ERROR_KEY) if isinstance(metrics, dict) else None
        if errors is not None and hasattr(errors, "peek"):
            values = errors.peek()
            if isinstance(values, float) or (isinstance(values, list) and not values):
                del metrics[TD_ERROR_KEY]


def _through_our_hook(name: str) -> Callable[..., Any]:
    def update(self: LearnerHooks, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(LearnerHooks, self), name)
        result = self._anyreduce.on_update_request(name, functools.partial(stock, *args, **kwargs))
        _drop_empty_td_errors(result)
        return result

    return update


for _name in _UPDATE_METHODS:
    require_attributes(Learner, _name)
    setattr(LearnerHooks, _name, _through_our_hook(_name))
