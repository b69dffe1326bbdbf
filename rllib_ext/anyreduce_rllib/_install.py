"""Installs our hooks in RLlib. They act only on a config that has opted in."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce import AnyReduceError, OptionError, Plan
from anyreduce._adapter import announce
from anyreduce_rllib._algorithm import complete_state, outlast_learners
from anyreduce_rllib._cluster import (
    amend_trial_resources,
    require_room,
    samplers,
    warn_if_gpus_are_taken,
)
from anyreduce_rllib._devices import (
    gpus_per_learner,
    place_env_runner,
    require_devices,
    require_placed_as_asked,
)
from anyreduce_rllib._episodes import patch_sharding
from anyreduce_rllib._extra_state import pickle_it_inside_msgpack
from anyreduce_rllib._learner import (
    AnyReduceLearner,
    patch_passes_in_any_order,
    plan_of_learner,
    with_anyreduce,
)
from anyreduce_rllib._opening import patch_saving_and_opening
from anyreduce_rllib._rendezvous import RendezvousBackendConfig
from anyreduce_rllib._reservation import release_gpu, reserve_own_gpu
from anyreduce_rllib._restarts import restart_lost_learners, restarts_of
from anyreduce_rllib._results import report
from anyreduce_rllib._settings import KEY, Settings
from anyreduce_rllib._upstream import (
    algorithm,
    checkpoints,
    impala,
    learner_manager,
    metrics,
    minibatches,
    offline,
)

_plans: "weakref.WeakKeyDictionary[LearnerGroup, Plan]" = weakref.WeakKeyDictionary()


def install() -> None:
    algorithm.wrap_learner_class(with_anyreduce)
    algorithm.before_validation(_apply_device_option)
    algorithm.amend_resource_request(amend_trial_resources)
    # Before the env runners start, so that an error comes at once.
    algorithm.before_algorithm_setup(_prepare)
    algorithm.place_env_runners(place_env_runner)
    algorithm.around_learner_group_init(_build_learners)
    algorithm.replace_train_backend(AnyReduceLearner, RendezvousBackendConfig)
    algorithm.clean_up_failed_builds()
    algorithm.after_cleanup(offline.release_data, impala.end_state_server, release_gpu)
    algorithm.before_callbacks(
        on_algorithm_init=_amend,
        on_evaluate_start=_before_evaluation,
        on_train_result=_report,
    )
    checkpoints.store_classes_without_actor_wrappers()
    offline.restore_without_env_runners()
    impala.hide_the_process_group()
    impala.leave_averaging_to(AnyReduceLearner)
    metrics.keep_explained_variance_on_the_device()
    minibatches.even_out_minibatches()
    learner_manager.handle_lost_learners()
    patch_sharding()
    patch_passes_in_any_order()
    patch_saving_and_opening()
    pickle_it_inside_msgpack()


def plan_of_learners(learners: object) -> Plan | None:
    return _plans.get(learners) if isinstance(learners, LearnerGroup) else None


def _amend(**event: Any) -> None:
    impala.feed_every_learner(event["algorithm"])
    algorithm.move_added_modules(event["algorithm"])
    complete_state(event["algorithm"])
    if restarts := restarts_of(event["algorithm"].learner_group):
        outlast_learners(event["algorithm"], restarts)


def _before_evaluation(**event: Any) -> None:
    event["algorithm"]._anyreduce_runners.before_evaluation()


def _report(**event: Any) -> None:
    learners = event["algorithm"].learner_group
    if restarts := restarts_of(learners):
        entry = restarts.run(lambda: report(learners, _plans[learners], restarts.count))
    else:
        entry = report(learners, _plans[learners], restarts=0)
    event["result"][KEY] = entry
    event["algorithm"]._anyreduce_runners.refresh_local_runner()


def _apply_device_option(config: AlgorithmConfig) -> None:
    """Put our `device` into RLlib's own option, by which Ray and Tune reserve GPUs."""
    if not config.enable_rl_module_and_learner:
        raise OptionError(
            "anyreduce works through the Learners of RLlib's new API stack, and this config is on "
            "the old one.\nRemove the call to config.api_stack(), or the one to configure()."
        )
    if config.framework_str != "torch":
        raise OptionError(f'anyreduce needs framework("torch"), not {config.framework_str!r}.')
    if config.is_offline and config.num_learners and Settings.of(config).max_restarts:
        raise OptionError(
            "max_restarts cannot serve offline data, whose stream ends with a learner.\n"
            "Remove the option, and resume from a checkpoint with anyreduce_rllib.restore()."
        )
    config.learners(num_gpus_per_learner=gpus_per_learner(config))


def _prepare(algorithm: Any) -> None:
    _check(algorithm.config)
    reserve_own_gpu(algorithm)


def _check(config: AlgorithmConfig) -> None:
    has_actors = config.num_learners or any(each.num_env_runners for each in samplers(config))
    if has_actors and not ray.is_initialized():
        ray.init()  # As the first actor would, a moment later.
    require_devices(config)
    require_room(config)


def _build_learners(
    learners: LearnerGroup, config: AlgorithmConfig, build: Callable[[AlgorithmConfig], None]
) -> None:
    # A LearnerGroup can be built with no Algorithm, and so with no validation.
    config = config.copy(copy_frozen=False)
    _apply_device_option(config)
    alone = config.copy(copy_frozen=False).env_runners(num_env_runners=0)
    _check(alone.evaluation(evaluation_num_env_runners=0))
    warn_if_gpus_are_taken(config)
    try:
        build(config)
    except RayTaskError as error:
        if isinstance(error.cause, AnyReduceError):
            raise error.cause from error
        raise
    learner_manager.install_manager(learners)
    _fetch_plan(learners)
    if learners.is_remote and Settings.of(config).max_restarts:
        restart_lost_learners(learners, functools.partial(_fetch_plan, learners))


def _fetch_plan(learners: LearnerGroup) -> None:
    plan = next(iter(learners.foreach_learner(plan_of_learner))).get()
    require_placed_as_asked(learners.config, learners)
    earlier, _plans[learners] = _plans.get(learners), plan
    if str(earlier) != str(plan):
        announce(plan)
