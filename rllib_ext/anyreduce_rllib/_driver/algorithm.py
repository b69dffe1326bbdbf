"""Hooks on one Algorithm: its state and checkpoints, and training steps that outlast a learner.

They are set on the instance, since a Tune trial's class would not see a patched method.
There Ray also changes the methods' signatures, so each hook takes any arguments.
"""

from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import (
    COMPONENT_ENV_RUNNER,
    COMPONENT_EVAL_ENV_RUNNER,
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_METRICS_LOGGER,
    COMPONENT_RL_MODULE,
)

from anyreduce._adapter import Stock, patch
from anyreduce_rllib._extra_state import extra_state, with_own_metrics
from anyreduce_rllib._opening import missing_from_algorithm, require_whole
from anyreduce_rllib._replay import Replay
from anyreduce_rllib._restarts import Restarts
from anyreduce_rllib._runners import Runners
from anyreduce_rllib._saving import for_reading, save_whole
from anyreduce_rllib._settings import KEY
from anyreduce_rllib._upstream.algorithm import is_asked_for, send_weights_afresh
from anyreduce_rllib._upstream.checkpoints import without_actor_wrappers
from anyreduce_rllib._upstream.learner_manager import manager_of
from anyreduce_rllib._upstream.lifetime_sums import mark_as_counted


def complete_state(algorithm: Any) -> None:
    replay = Replay(algorithm)
    algorithm._anyreduce_runners = runners = Runners(algorithm)

    @patch(algorithm, "get_state")
    def get_state(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        state, components = stock(*args, **kwargs), args[0] if args else kwargs.get("components")
        if is_asked_for(algorithm, KEY, components, kwargs.get("not_components")):
            # After a loss, this checkpoint is the only way on.
            manager = manager_of(algorithm.learner_group)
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

    own_class: Any = without_actor_wrappers(type(algorithm))
    if own_class.set_weights is Algorithm.set_weights:

        @patch(algorithm, "set_weights")
        def set_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
            """Stock goes on to a method of the old stack's runners, which raises."""
            weights = {COMPONENT_RL_MODULE: args[0] if args else kwargs["weights"]}
            algorithm.set_state({COMPONENT_LEARNER_GROUP: {COMPONENT_LEARNER: weights}})

    @patch(algorithm, "save_to_path")
    def save_to_path(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return save_whole(stock, *args, **kwargs)

    @patch(algorithm, "restore_from_path")
    def restore_from_path(stock: Stock, *args: Any, **kwargs: Any) -> None:
        given = args[0] if args else kwargs.pop("path")
        folder = for_reading(given, kwargs.pop("filesystem", None))
        if part := kwargs.get("component"):
            of_learners = part.startswith(COMPONENT_LEARNER_GROUP)
            with runners.setting(weights=of_learners, connectors=not of_learners):
                folder.pass_to(stock, like=given, **kwargs)
            if part.startswith(f"{COMPONENT_ENV_RUNNER}/{COMPONENT_RL_MODULE}"):
                algorithm.env_runner_group.sync_weights()
            return
        require_whole(folder, missing_from_algorithm(folder, runners.pipelines()))
        with runners.setting(weights=True, connectors=True, steps=True):
            kwargs.pop("component", None)  # Stock fails on None.
            folder.pass_to(stock, like=given, **kwargs)
            # It may be from an Algorithm with a local runner, and this one without, or the reverse.
            if (folder / COMPONENT_ENV_RUNNER).exists():
                folder /= COMPONENT_ENV_RUNNER
            for name, pipeline in runners.pipelines().items():
                (folder / name).pass_to(pipeline.restore_from_path, like=given)

    @patch(algorithm, "training_step")
    def training_step(stock: Stock, *args: Any) -> Any:
        with replay.warming_up(), runners.training():
            return stock(*args)


def outlast_learners(algorithm: Any, restarts: Restarts) -> None:
    seen = restarts.count

    @patch(algorithm, "training_step")
    def training_step(stock: Stock, *args: Any) -> Any:
        def step() -> Any:
            nonlocal seen
            if seen != (count := restarts.count):
                send_weights_afresh(algorithm)
                mark_as_counted(algorithm)
                seen = count
            return stock(*args)

        outcome = restarts.run(step)
        restarts.run(lambda: restarts.keep_copy(only_if_due=True))
        return outcome
