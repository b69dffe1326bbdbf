"""AnyReduceLearner, which has every override that comes ahead of the user's Learner class."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from ray.rllib.algorithms.ppo.default_ppo_rl_module import DefaultPPORLModule
from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.minibatch_utils import MiniBatchDummyIterator
from typing_extensions import override

from anyreduce import AnyReduceError, OptionError
from anyreduce._adapter import Stock, replace
from anyreduce_rllib._checkpoints import missing_from_learner, open_whole, save_whole
from anyreduce_rllib._compat import AGREES_ON_UPDATES, HAS_TRAINING_DATA, UPDATE_METHODS
from anyreduce_rllib._episodes import WholeBatch, keep_own_rows, module_of
from anyreduce_rllib._fast.batches import to_host
from anyreduce_rllib._fast.metrics import catch_up
from anyreduce_rllib._fast.minibatches import IS_PRIVATE
from anyreduce_rllib._learner import coefficients
from anyreduce_rllib._learner.metrics import drop_empty_td_errors, forget_td_errors
from anyreduce_rllib._learner.step import SteppingLearner
from anyreduce_rllib._learner.sync import LearnerSync, Snapshot
from anyreduce_rllib._learner.uneven_shards import NeverEmpty
from anyreduce_rllib._settings import KEY, calling_as_opted_in
from anyreduce_rllib._stored_state import (
    extra_state,
    own_class,
    saved_if_possible,
    with_own_metrics,
)

if TYPE_CHECKING:
    _Learner = TorchLearner
else:
    _Learner = object  # A mixin: the user's class comes after it.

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


def compute_gradients(stock: Stock, learner: object, *args: Any, **kwargs: Any) -> Any:
    """SAC and CQL make their backward passes in the order of a set of modules."""
    compute = functools.partial(stock, learner, *args, **kwargs)
    if isinstance(learner, AnyReduceLearner):
        return learner._anyreduce.update.as_one_pass(compute)
    return compute()


def uncompiled_update(stock: Stock, learner: Any, *args: Any, **kwargs: Any) -> Any:
    """Skip IMPALA's own sum of the gradients of several agents, which needs torch.distributed."""
    method = TorchLearner._uncompiled_update if isinstance(learner, AnyReduceLearner) else stock
    return method(learner, *args, **kwargs)


def sync_of(learner: object) -> LearnerSync:
    assert isinstance(learner, AnyReduceLearner)
    return learner._anyreduce


def join_new_group(learner: object, snapshot: Snapshot) -> None:
    """Open a group with the other learners, as a survivor or a replacement, and resume."""
    assert isinstance(learner, AnyReduceLearner)
    if "_anyreduce" in vars(learner):
        learner._anyreduce.rejoin()
    else:
        learner._anyreduce_is_replacement = True
        learner.build()
        learner._anyreduce_is_replacement = False
    learner._anyreduce.resume(snapshot)


class AnyReduceLearner(_Learner):
    """Averages RLlib's gradient dict, and wraps nothing in DDP.

    Learners have parameters that DDP never sees, such as SAC's alpha, and their models are too
    small to gain from its overlap.
    """

    _anyreduce_is_replacement = _anyreduce_hides_distribution = _anyreduce_has_whole_batch = False

    @functools.cached_property
    def _anyreduce(self) -> LearnerSync:
        """Raise if the LearnerSync is used before build() has set it."""
        raise AnyReduceError("This Learner has not been built. Call its build() first.")

    @override
    def build(self) -> None:
        if "_anyreduce" not in vars(self):
            self._anyreduce = LearnerSync(self)
            self._anyreduce.build(super().build)

    @override
    def add_module(self, **kwargs: Any) -> Any:
        module_id = kwargs["module_id"]
        with self._anyreduce.between_updates():
            with replace(self, "_anyreduce_hides_distribution", True):  # Or stock would use DDP.
                spec = super().add_module(**kwargs)
            self._anyreduce.removed_modules.discard(module_id)
            self._anyreduce.modes.on_build(only=module_id)
            coefficients.train_the_alpha_in_use(self, module_id)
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
            coefficients.make_removable(self, module_id)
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
            kwargs["optimizer"].register_step_pre_hook(
                lambda optimizer, *_: self._anyreduce.update.average_if_skipped(optimizer)
            )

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
        catch_up(self.metrics)  # What was put off reads coefficients that are about to change.
        adapt = functools.partial(super().after_gradient_based_update, timesteps=timesteps)
        self._anyreduce.update.adapt_coefficients(adapt)
        self._anyreduce.schedules.on_update(timesteps)

    @override
    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Weights for inference need not wait for a thread's update to end.
        for_inference = kwargs.get("inference_only")
        with contextlib.nullcontext() if for_inference else self._anyreduce.at_rest():
            state = super().get_state(*args, **kwargs)
            if for_inference:
                # Env runners compute a recurrent critic's states, which training needs.
                for module_id in (weights := state.get(COMPONENT_RL_MODULE, {})):
                    module = self.module[module_id]
                    if isinstance(module, DefaultPPORLModule) and module.is_stateful():
                        weights[module_id] = module.get_state()
            if COMPONENT_OPTIMIZER in state:
                connector = self._learner_connector
                state[KEY] = coefficients.save(self) | {
                    _SCHEDULES: self._anyreduce.schedules.save(),
                    _MODES: self._anyreduce.modes.save(),
                    _CONNECTOR: connector and saved_if_possible("a connector", connector.get_state),
                }
            return with_own_metrics(state)

    @override
    def set_state(self, state: dict[str, Any]) -> None:
        ours = extra_state(state)
        with self._anyreduce.between_updates(), _replacing_weights(self):
            self._anyreduce.modes.load(ours.get(_MODES, {}))  # The optimizers go by the dtypes.
            super().set_state(with_own_metrics(state))
            if COMPONENT_OPTIMIZER in state:
                coefficients.reset(self, state[COMPONENT_OPTIMIZER])
                self._anyreduce.schedules.load(ours.get(_SCHEDULES, {}), state[COMPONENT_OPTIMIZER])
                forget_td_errors(self)
            coefficients.load(self, ours)
            if ours.get(_CONNECTOR) and self._learner_connector:
                self._learner_connector.set_state(copy.deepcopy(ours[_CONNECTOR]))

    @override
    def save_to_path(self, *args: Any, **kwargs: Any) -> Any:
        with self._anyreduce.at_rest():
            return save_whole(super().save_to_path, *args, **kwargs)

    @override
    def restore_from_path(self, path: Any, **options: Any) -> None:
        folder = open_whole(path, options, missing_from_learner)
        if "_anyreduce" not in vars(self):  # From from_checkpoint(), to train by itself.
            # Releases up to 0.2.0 stored the actor's class, which skips any override added since.
            self.__class__ = own_class(type(self))
            if self.distributed:
                self.config.learners(num_learners=0)
            self.build()
        with self._anyreduce.between_updates(), _replacing_weights(self):
            folder.pass_to(super().restore_from_path, like=path, **options)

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
        stock, update = super()._update, self._anyreduce.update
        with calling_as_opted_in():
            outcome = update.on_minibatch(lambda rows: stock(rows, *args, **kwargs), batch)
        outputs, losses, metrics = outcome or ({}, {}, {})
        if metrics:  # Only older Rays return any, and then wait for the GPU for each in turn.
            losses, metrics = to_host((dict(losses), dict(metrics)))
        return outputs, losses, metrics

    def _update_module_kl_coeff(self, *args: Any, **kwargs: Any) -> None:
        """Leave alone a module that had no data. Stock would warn that its KL is not finite."""
        if not self._anyreduce.update.had_no_data(args[0] if args else kwargs["module_id"]):
            super()._update_module_kl_coeff(*args, **kwargs)  # type: ignore[misc]

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        sync, episodes = self._anyreduce, training_data.episodes
        if episodes and (gone := sync.removed_modules):  # A replay buffer may still have theirs.
            training_data.episodes = type(episodes)(e for e in episodes if module_of(e) not in gone)
        batch = super()._make_batch_if_necessary(training_data)  # type: ignore[no-untyped-call]
        if episodes:
            setattr(batch, IS_PRIVATE, True)
        if isinstance(episodes, WholeBatch):
            keep_own_rows(batch, sync.group.rank, sync.group.world_size)
        if sync.has_peers and not AGREES_ON_UPDATES and batch is not None:
            batch.policy_batches = NeverEmpty(batch.policy_batches)
        return batch

    if not HAS_TRAINING_DATA:

        def _update_from_batch_or_episodes(self, *, batch: Any = None, **options: Any) -> Any:
            is_empty = isinstance(batch, MultiAgentBatch) and not batch.policy_batches
            if is_empty and self._anyreduce.has_peers:
                batch.policy_batches = NeverEmpty()
            self._anyreduce_has_whole_batch = isinstance(options.get("episodes"), WholeBatch)
            stock = super()._update_from_batch_or_episodes  # type: ignore[misc]
            return stock(batch=batch, **options)

        def _log_steps_trained_metrics(self, batch: Any) -> None:
            """On these Rays, this is the first to be given what the connectors made."""
            if self._anyreduce_has_whole_batch:
                keep_own_rows(batch, self._anyreduce.group.rank, self._anyreduce.group.world_size)
            super()._log_steps_trained_metrics(batch)

    def _set_slicing_by_batch_id(self, batch: Any, *, value: bool) -> Any:
        """On every Ray, this is given the whole shard just before it is cut into minibatches."""
        if value and self._anyreduce.has_peers:
            batch.policy_batches = dict(batch.policy_batches)
            self._anyreduce.update.shares.count_shard(batch.policy_batches)
            if not AGREES_ON_UPDATES:
                batch._anyreduce_agree = self._anyreduce.update.uneven_shards.most_minibatches
        return super()._set_slicing_by_batch_id(batch, value=value)

    def _sync_update_plan(self, plan: Any) -> Any:
        return self._anyreduce.update.agree_on(plan)

    def _create_iterator_if_necessary(self, **kwargs: Any) -> Any:
        """Repeat an empty batch for each epoch. Stock takes its size of 0 to mean one epoch."""
        minibatches = super()._create_iterator_if_necessary(**kwargs)
        if isinstance(minibatches, MiniBatchDummyIterator) and kwargs.get("num_epochs", 1) > 1:
            return list(minibatches) * max(self._anyreduce.update.minibatches, 1)
        return minibatches

    def _log_metrics(self, batch: Any) -> None:
        if batch.policy_batches:  # Stock would warn.
            super()._log_metrics(batch)


@contextlib.contextmanager
def _replacing_weights(learner: Learner) -> Iterator[None]:
    """Have the block load weights of any age, and give them a new sequence number.

    Learners and env runners ignore weights whose number is not above that of their own.
    """
    earlier, learner._weights_seq_no = learner._weights_seq_no, 0
    try:
        yield
    finally:
        learner._weights_seq_no = max(learner._weights_seq_no, earlier and earlier + 1)


def _update_method(name: str) -> Callable[..., Any]:
    def update(self: AnyReduceLearner, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(super(AnyReduceLearner, self), name)
        result = self._anyreduce.on_update_request(name, functools.partial(stock, *args, **kwargs))
        drop_empty_td_errors(result)
        return result

    return update


for _name in UPDATE_METHODS:
    setattr(AnyReduceLearner, _name, _update_method(_name))
