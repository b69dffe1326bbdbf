"""Overrides TorchLearner's private methods, to call the LearnerSync."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.metrics import TD_ERROR_KEY

from anyreduce import Group
from anyreduce._adapter import require_attributes
from anyreduce_rllib._upstream.metrics import in_our_minibatch

require_attributes(
    TorchLearner,
    "_make_modules_ddp_if_necessary",
    "_set_optimizer_state",
    "_update",
    "after_gradient_based_update",
    "distributed",
    "postprocess_gradients",
)

# Whether learners settle before an update which minibatches and modules they will all train.
AGREES_ON_UPDATES = hasattr(Learner, "_sync_update_plan")
_UPDATE_METHODS = (
    ("update",)
    if hasattr(Learner, "update")
    else ("update_from_batch", "update_from_episodes", "update_from_iterator")
)

if TYPE_CHECKING:
    _Learner = TorchLearner
else:
    _Learner = object  # A mixin: the user's class comes after it.


class _LearnerSync(Protocol):
    group: Group
    removed_modules: set[str]

    def on_update_request(self, method: str, update: Callable[[], Any]) -> Any: ...

    def on_minibatch(self, train: Callable[[], Any], module_ids: Collection[str]) -> Any: ...

    def share_modules(self) -> None: ...


def optimizers_in_order(learner: Learner) -> dict[str, Any]:
    return {name: learner._named_optimizers[name] for name in sorted(learner._named_optimizers)}


@contextlib.contextmanager
def as_if_not_distributed(learner: "LearnerHooks") -> Iterator[None]:
    """Keeps add_module() from wrapping the new module in DDP."""
    learner._anyreduce_hides_distribution = True
    try:
        yield
    finally:
        learner._anyreduce_hides_distribution = False


class LearnerHooks(_Learner):
    _anyreduce: _LearnerSync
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
        train = functools.partial(super()._update, batch, *args, **kwargs)
        with in_our_minibatch():
            outcome = self._anyreduce.on_minibatch(
                train if batch else lambda: None, module_ids=batch
            )
        outputs, losses, metrics = outcome or ({}, {}, {})
        if metrics:  # Only older Rays return any, and then wait for the GPU for each in turn.
            losses, metrics = dict(losses), dict(metrics)
            _fetch_scalars(losses, metrics)
        return outputs, losses, metrics

    def _create_iterator_if_necessary(self, **kwargs: Any) -> Any:
        """Give a learner with no data one empty minibatch. With none, Ray 2.45 to 2.60 raise."""
        minibatches = super()._create_iterator_if_necessary(**kwargs)
        is_empty = not AGREES_ON_UPDATES and minibatches == {}
        return [MultiAgentBatch({}, env_steps=0)] if is_empty else minibatches

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        """Drop a replay buffer's episodes of removed modules. Only newer Rays call this."""
        if training_data.episodes and (gone := self._anyreduce.removed_modules):
            episodes = training_data.episodes
            training_data.episodes = [
                e for e in episodes if getattr(e, "module_id", None) not in gone
            ]
        return super()._make_batch_if_necessary(training_data)  # type: ignore[no-untyped-call]

    def _set_optimizer_state(self, state: Any) -> None:
        """Keep Adam's betas and the like plain. Older Rays make tensors, which fail on GPUs."""
        super()._set_optimizer_state(state)
        for name in state.keys() & self._named_optimizers.keys():
            saved = state[name]["state"]["param_groups"]
            optimizer: Any = self._named_optimizers[name]
            for group, settings in zip(optimizer.param_groups, saved, strict=True):
                group.update({key: _plain(settings[key]) for key in settings if key != "params"})

    def _sync_update_plan(self, plan: Any) -> Any:
        """Agree on the minibatches and modules. Stock cannot without torch.distributed."""
        if self._anyreduce.group.world_size == 1:
            return plan
        fields = [field if isinstance(field, tuple) else (field,) for field in plan]
        numbers = torch.tensor([int(number) for field in fields for number in field], device="cpu")
        most = iter(self._anyreduce.group.all_reduce(numbers, "max").tolist())

        def agreed(own: Any) -> Any:
            return tuple(map(agreed, own)) if isinstance(own, tuple) else type(own)(next(most))

        return type(plan)(*map(agreed, plan))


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


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return type(setting)(map(_plain, setting))
    return setting.tolist() if hasattr(setting, "tolist") else setting


def _drop_empty_td_errors(result: object) -> None:
    """Drop the lone NaN that a module with no data reports, on which DQN and SAC fail."""
    for metrics in result.values() if isinstance(result, dict) else ():
        errors = metrics.get(TD_ERROR_KEY) if isinstance(metrics, dict) else None
        if errors is not None and hasattr(errors, "peek") and isinstance(errors.peek(), float):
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
