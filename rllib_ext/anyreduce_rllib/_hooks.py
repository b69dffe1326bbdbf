"""What happens, and when, to a config that has opted in."""

import weakref
from collections.abc import Callable

import ray
from ray.exceptions import RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce import AnyReduceError, OptionError, Plan
from anyreduce._messages import announce
from anyreduce_rllib import _upstream
from anyreduce_rllib._cluster import require_room, warn_if_gpus_are_taken
from anyreduce_rllib._devices import gpus_per_learner, require_devices, require_placed_as_asked
from anyreduce_rllib._learner import AnyReduceLearner, plan_of_learner, with_anyreduce
from anyreduce_rllib._meeting import MeetingConfig
from anyreduce_rllib._settings import opted_in

_plans: "weakref.WeakKeyDictionary[LearnerGroup, Plan]" = weakref.WeakKeyDictionary()


def install() -> None:
    _upstream.wrap_learner_class(opted_in, with_anyreduce)
    _upstream.before_validation(opted_in, _settle)
    # Before the env runners start, so that bad news comes at once.
    _upstream.before_algorithm_setup(opted_in, _check)
    _upstream.around_learner_group_init(opted_in, _build_learners)
    _upstream.replace_train_backend(AnyReduceLearner, MeetingConfig)


def plan_of_learners(learners: object) -> Plan | None:
    return _plans.get(learners) if isinstance(learners, LearnerGroup) else None


def _settle(config: AlgorithmConfig) -> None:
    """Put the device into RLlib's own option, which is what Ray and Tune reserve by."""
    if not config.enable_rl_module_and_learner:
        raise OptionError(
            "anyreduce works through the Learners of RLlib's new API stack, and this config is on "
            "the old one.\nRemove the call to config.api_stack(), or the one to configure()."
        )
    if config.framework_str != "torch":
        raise OptionError(f'anyreduce needs framework("torch"), not {config.framework_str!r}.')
    config.learners(num_gpus_per_learner=gpus_per_learner(config))


def _check(config: AlgorithmConfig) -> None:
    if config.num_learners and not ray.is_initialized():
        ray.init()  # As the first actor would, a moment later.
    require_devices(config)
    require_room(config)


def _build_learners(
    learners: LearnerGroup, config: AlgorithmConfig, build: Callable[[AlgorithmConfig], None]
) -> None:
    # A LearnerGroup can be built with no Algorithm, and so with no validation.
    config = config.copy(copy_frozen=False)
    _settle(config)
    _check(config)
    warn_if_gpus_are_taken(config)
    try:
        build(config)
    except RayTaskError as error:
        if isinstance(error.cause, AnyReduceError):
            raise error.cause from error
        raise
    plan = next(iter(learners.foreach_learner(plan_of_learner))).get()
    require_placed_as_asked(config, plan)
    _plans[learners] = plan
    announce(plan)
