"""An Algorithm's added state, its checkpoints, its training steps and our entry in its results.

A Tune trial's class would not see a patched method, so most patches are made on the instance, from
a callback. There Ray also changes the methods' signatures, so each patch takes any arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import (
    COMPONENT_ENV_RUNNER,
    COMPONENT_EVAL_ENV_RUNNER,
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_METRICS_LOGGER,
    COMPONENT_RL_MODULE,
)
from ray.rllib.utils.checkpoints import Checkpointable

from anyreduce._adapter import Stock, patch
from anyreduce_rllib._checkpoints import missing_from_algorithm, open_whole, save_whole
from anyreduce_rllib._driver.learner_group import AnyReduceLearnerGroup
from anyreduce_rllib._driver.replay import Replay
from anyreduce_rllib._driver.runners import Runners
from anyreduce_rllib._settings import KEY, opted_in
from anyreduce_rllib._stored_state import extra_state, own_class, with_own_metrics


def make_callback(stock: Stock, event: str, *args: Any, **kwargs: Any) -> Any:
    handlers: dict[str, Callable[..., None]] = {
        "on_algorithm_init": on_algorithm_init,
        "on_evaluate_start": lambda algorithm, **_: algorithm._anyreduce_runners.send_filters(),
        "on_train_result": on_train_result,
    }
    if event in handlers and opted_in(kwargs["kwargs"]["algorithm"].config):
        handlers[event](**kwargs["kwargs"])
    return stock(event, *args, **kwargs)


def on_algorithm_init(*, algorithm: Any, **_: object) -> None:
    algorithm._anyreduce_runners = runners = Runners(algorithm)
    replay = Replay(algorithm)
    _feed_every_learner(algorithm)
    _patch_state(algorithm, runners, replay)
    _patch_checkpoints(algorithm, runners)
    _patch_training_step(algorithm, runners, replay)


def on_train_result(*, algorithm: Any, result: dict[str, Any], **_: object) -> None:
    result[KEY] = algorithm.learner_group.report(algorithm._anyreduce_runners.fast_paths())
    algorithm._anyreduce_runners.refresh_local_runner()


def step(stock: Stock, algorithm: Algorithm) -> Any:
    """Look for a dead learner after any error of Ray's, where a death can first show."""
    try:
        return stock(algorithm)
    except RayError as error:
        learners = algorithm.learner_group
        if isinstance(learners, AnyReduceLearnerGroup) and learners.manager:
            learners.manager.raise_any_loss_behind(error)
        raise


def restore(stock: Stock, algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
    """Skip stock's update of the env runners. On the class, this also serves a call of super()."""
    if opted_in(algorithm.config) and algorithm.env_runner_group is None:
        stock = Checkpointable.restore_from_path
    stock(algorithm, *args, **kwargs)


def _feed_every_learner(algorithm: Any) -> None:
    """Share out the aggregators. Older Rays give all to the first learner, and never train."""
    if algorithm._aggregator_actor_manager is not None:
        learners, assigned = algorithm.config.num_learners, algorithm._aggregator_actor_to_learner
        if len(set(assigned.values())) < (learners or 1):
            assigned.update({aggregator: aggregator % learners for aggregator in assigned})


def _patch_state(algorithm: Any, runners: Runners, replay: Replay) -> None:
    @patch(algorithm, "get_state")
    def get_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        state, components = stock(*args, **kwargs), args[0] if args else kwargs.get("components")
        if algorithm._check_component(KEY, components, kwargs.get("not_components")):
            # After a loss, this checkpoint is the only way on.
            manager = algorithm.learner_group.manager
            buffer = replay.save(always=bool(manager and manager.has_failed))
            state[KEY] = {"time_total_s": algorithm._time_total, **buffer}
        return with_own_metrics(state)

    @patch(algorithm, "set_state")
    def set_state(stock: Stock, *args: Any, **kwargs: Any) -> None:
        state = with_own_metrics(args[0] if args else kwargs["state"])
        # Without a local runner, the connectors are not under that runner's name.
        of_runner, pipelines = state.get(COMPONENT_ENV_RUNNER, state), runners.pipelines()
        connectors = pipelines.keys() & of_runner.keys()
        with runners.setting(
            weights=COMPONENT_LEARNER_GROUP in state,
            connectors=bool(connectors),
            steps=COMPONENT_METRICS_LOGGER in state,
        ):
            # Stock would give the evaluation runner the training runner's, or fail without one.
            of_evaluation = state.pop(COMPONENT_EVAL_ENV_RUNNER, None)
            if COMPONENT_METRICS_LOGGER in state:
                algorithm.metrics.stats.clear()  # Older Rays keep those that the state lacks.
            stock(state)
            for name in connectors:
                pipelines[name].set_state(of_runner[name])
            runners.set_own_state(state.get(COMPONENT_ENV_RUNNER, {}), of_evaluation or {})
        ours = extra_state(state)
        algorithm._time_total = ours.get("time_total_s", algorithm._time_total)
        replay.load(ours)

    if own_class(type(algorithm)).set_weights is Algorithm.set_weights:

        @patch(algorithm, "set_weights")
        def set_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
            """Stock goes on to a method of the old stack's runners, which raises."""
            weights = {COMPONENT_RL_MODULE: args[0] if args else kwargs["weights"]}
            algorithm.set_state({COMPONENT_LEARNER_GROUP: {COMPONENT_LEARNER: weights}})


def _patch_checkpoints(algorithm: Any, runners: Runners) -> None:
    patch(algorithm, "save_to_path")(save_whole)

    @patch(algorithm, "restore_from_path")
    def restore_from_path(stock: Stock, *args: Any, **kwargs: Any) -> None:
        given = args[0] if args else kwargs.pop("path")
        missing = functools.partial(missing_from_algorithm, runners.pipelines())
        folder = open_whole(given, kwargs, missing)
        if part := kwargs.get("component"):
            of_learners = part.startswith(COMPONENT_LEARNER_GROUP)
            with runners.setting(weights=of_learners, connectors=not of_learners):
                folder.pass_to(stock, like=given, **kwargs)
            if part.startswith(f"{COMPONENT_ENV_RUNNER}/{COMPONENT_RL_MODULE}"):
                algorithm.env_runner_group.sync_weights()
            return
        with runners.setting(weights=True, connectors=True, steps=True):
            kwargs.pop("component", None)  # Stock fails on None.
            folder.pass_to(stock, like=given, **kwargs)
            # It may be from an Algorithm with a local runner, and this one without, or the reverse.
            if (folder / COMPONENT_ENV_RUNNER).exists():
                folder /= COMPONENT_ENV_RUNNER
            for name, pipeline in runners.pipelines().items():
                (folder / name).pass_to(pipeline.restore_from_path, like=given)


def _patch_training_step(algorithm: Any, runners: Runners, replay: Replay) -> None:
    restarts, seen = algorithm.learner_group.restarts, 0

    @patch(algorithm, "training_step")
    def training_step(stock: Stock, *args: Any) -> Any:
        def attempt() -> Any:
            nonlocal seen
            if restarts and seen != (count := restarts.count):
                runners.after_restart()
                seen = count
            with replay.warming_up(), runners.training():
                return stock(*args)

        if not restarts:
            return attempt()
        outcome = restarts.run(attempt)
        restarts.keep_copy_if_due()
        return outcome
