"""The mixin for the user's Learner class, whose hooks call a LearnerSync.

Stored checkpoints of a Learner name this module and AnyReduceLearner.
"""

import contextlib
import copy
import functools
import inspect
from typing import Any, cast

from ray.rllib.algorithms.cql.torch.cql_torch_learner import CQLTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from typing_extensions import override

from anyreduce import AnyReduceError, OptionError, Plan
from anyreduce._adapter import Stock, patch
from anyreduce_rllib import _coefficients
from anyreduce_rllib._extra_state import extra_state, saved_if_possible, with_own_metrics
from anyreduce_rllib._modules import add_recurrent_critics
from anyreduce_rllib._opening import missing_from_learner, require_whole
from anyreduce_rllib._saving import for_reading, save_whole
from anyreduce_rllib._settings import KEY
from anyreduce_rllib._stepping import SteppingLearner
from anyreduce_rllib._sync import LearnerSync, Snapshot
from anyreduce_rllib._upstream.learner import (
    LearnerHooks,
    as_if_not_distributed,
    detach_from_actor,
    forget_td_errors,
    replacing_weights,
)
from anyreduce_rllib._upstream.minibatches import AGREES_ON_UPDATES

_SCHEDULES, _MODES, _CONNECTOR = "schedules", "modes", "connector"


@functools.cache
def with_anyreduce(learner_class: type) -> type:
    """Subclass `learner_class` with ours in front, so its overrides see averaged gradients."""
    if not (isinstance(learner_class, type) and issubclass(learner_class, TorchLearner)):
        raise OptionError(f"learner_class={learner_class!r} must be a subclass of TorchLearner.")
    if issubclass(learner_class, AnyReduceLearner):
        return learner_class
    # SteppingLearner lands just before TorchLearner, which therefore cannot be named before it.
    own = () if learner_class is TorchLearner else (learner_class,)
    return type(learner_class.__name__, (AnyReduceLearner, *own, SteppingLearner), {})


def patch_passes_in_any_order() -> None:
    """SAC and CQL make their backward passes in the order of a set of modules."""

    @patch(SACTorchLearner, "compute_gradients")
    @patch(CQLTorchLearner, "compute_gradients")
    def compute_gradients(stock: Stock, learner: object, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(stock, learner, *args, **kwargs)
        if isinstance(learner, AnyReduceLearner):
            return learner._anyreduce.update.as_one_pass(compute)
        return compute()


def sync_of(learner: object) -> LearnerSync:
    assert isinstance(learner, AnyReduceLearner)
    return learner._anyreduce


def plan_of_learner(learner: object) -> Plan:
    return sync_of(learner).group.plan


def take_timings(learner: object) -> tuple[float, float]:
    return sync_of(learner).take_timings()


def join_new_group(learner: object, snapshot: Snapshot) -> None:
    """Open a group with the other learners, as a survivor or a replacement, and resume."""
    assert isinstance(learner, AnyReduceLearner)
    if "_anyreduce" in vars(learner):
        learner._anyreduce.rejoin()
    else:
        learner._anyreduce_is_replacement = True
        learner.build()
    learner._anyreduce.resume(snapshot)


class AnyReduceLearner(LearnerHooks):
    """Averages RLlib's gradient dict, and wraps nothing in DDP.

    Learners have parameters that DDP never sees, such as SAC's alpha, and their models are too
    small to gain from its overlap.
    """

    _anyreduce_is_replacement = False

    @functools.cached_property
    def _anyreduce(self) -> LearnerSync:
        """Raise if the LearnerSync is used before build() has set it."""
        raise AnyReduceError("This Learner has not been built. Call its build() first.")

    @override
    def build(self) -> None:
        if "_anyreduce" not in vars(self):
            self._anyreduce = LearnerSync(self)
            self._anyreduce.build(super().build, is_replacement=self._anyreduce_is_replacement)

    @override
    def add_module(self, **kwargs: Any) -> Any:
        module_id = kwargs["module_id"]
        with self._anyreduce.between_updates():
            with as_if_not_distributed(self):
                spec = super().add_module(**kwargs)
            self._anyreduce.removed_modules.discard(module_id)
            self._anyreduce.modes.on_build(only=module_id)
            _coefficients.train_the_alpha_in_use(self, module_id)
            with self._anyreduce.reporting_errors():
                self._anyreduce.share_modules(only=module_id)
        return spec or self.config.rl_module_spec  # SAC's returns nothing.

    @override
    def remove_module(self, module_id: str, **kwargs: Any) -> Any:
        # Several of RLlib's own Learners refuse this argument, which LearnerGroup always passes.
        to_train = kwargs.get(name := "new_should_module_be_updated")
        if len(inspect.signature(super().remove_module).parameters) == 1:
            kwargs.pop(name, None)
        with self._anyreduce.between_updates():
            _coefficients.make_removable(self, module_id)
            spec = super().remove_module(module_id, **kwargs)
            self._anyreduce.removed_modules.add(module_id)
            if to_train is not None:
                self.config.multi_agent(policies_to_train=to_train)
        return spec or self.config.rl_module_spec

    @override
    def should_module_be_updated(self, module_id: str, multi_agent_batch: Any = None) -> bool:
        if module_id in self._anyreduce.removed_modules:
            return False  # This batch was in a queue at the time.
        rows = multi_agent_batch.policy_batches.get(module_id) if multi_agent_batch else None
        if not AGREES_ON_UPDATES and rows is not None and len(rows) == 0:
            return False
        return bool(super().should_module_be_updated(module_id, multi_agent_batch))

    @override
    def register_optimizer(self, **kwargs: Any) -> None:
        super().register_optimizer(**kwargs)
        self._anyreduce.schedules.on_register(kwargs["optimizer"], kwargs.get("lr_or_lr_schedule"))
        if self._anyreduce.has_peers:
            kwargs["optimizer"].register_step_pre_hook(self._anyreduce.before_step)

    @override
    def compute_losses(self, *args: Any, **kwargs: Any) -> Any:
        return self._anyreduce.update.weigh_losses(super().compute_losses(*args, **kwargs))

    @override
    def postprocess_gradients(self, gradients_dict: dict[Any, Any]) -> Any:
        return super().postprocess_gradients(self._anyreduce.update.average(gradients_dict))

    @override
    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        update = self._anyreduce.update
        if not update.averaged:  # Now, so that all learners find the same NaNs.
            gradients_dict = update.average(gradients_dict)
        super().apply_gradients(gradients_dict)
        update.averaged = False

    @override
    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        cast(SteppingLearner, self)._anyreduce_log_the_rest()
        adapt = functools.partial(super().after_gradient_based_update, timesteps=timesteps)
        self._anyreduce.update.adapt_coefficients(adapt)
        self._anyreduce.schedules.on_update(timesteps)

    @override
    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Weights for inference need not wait for a thread's update to end.
        with (
            contextlib.nullcontext() if kwargs.get("inference_only") else self._anyreduce.at_rest()
        ):
            state = super().get_state(*args, **kwargs)
            if kwargs.get("inference_only"):
                add_recurrent_critics(self, state.get(COMPONENT_RL_MODULE, {}))
            if COMPONENT_OPTIMIZER in state:
                connector = self._learner_connector
                state[KEY] = _coefficients.save(self) | {
                    _SCHEDULES: self._anyreduce.schedules.save(),
                    _MODES: self._anyreduce.modes.save(),
                    _CONNECTOR: connector and saved_if_possible("a connector", connector.get_state),
                }
            return with_own_metrics(state)

    @override
    def set_state(self, state: dict[str, Any]) -> None:
        ours = extra_state(state)
        with self._anyreduce.between_updates(), replacing_weights(self):
            self._anyreduce.modes.load(ours.get(_MODES, {}))  # The optimizers go by the dtypes.
            super().set_state(with_own_metrics(state))
            if COMPONENT_OPTIMIZER in state:
                _coefficients.reset(self, state[COMPONENT_OPTIMIZER])
                self._anyreduce.schedules.load(ours.get(_SCHEDULES, {}), state[COMPONENT_OPTIMIZER])
                forget_td_errors(self)
            _coefficients.load(self, ours)
            if ours.get(_CONNECTOR) and self._learner_connector:
                self._learner_connector.set_state(copy.deepcopy(ours[_CONNECTOR]))

    @override
    def save_to_path(self, *args: Any, **kwargs: Any) -> Any:
        with self._anyreduce.at_rest():
            return save_whole(super().save_to_path, *args, **kwargs)

    @override
    def restore_from_path(self, path: Any, **options: Any) -> None:
        folder = for_reading(path, options.pop("filesystem", None))
        if not options.get("component"):
            require_whole(folder, missing_from_learner(folder))
        if "_anyreduce" not in vars(self):  # From from_checkpoint().
            detach_from_actor(self)
            self.build()
        with self._anyreduce.between_updates(), replacing_weights(self):
            folder.pass_to(super().restore_from_path, like=path, **options)
