"""Keeps the env runners' copies of the weights and the connectors' state up to date.

Stock's runners ignore weights whose sequence number is not higher than their own. Newer Rays also
drop a state for a remote runner that is still setting the one before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.core import (
    COMPONENT_ENV_TO_MODULE_CONNECTOR,
    COMPONENT_LEARNER,
    COMPONENT_MODULE_TO_ENV_CONNECTOR,
    COMPONENT_RL_MODULE,
)
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    WEIGHTS_SEQ_NO,
)

from anyreduce._adapter import Stock, patch, replace
from anyreduce_rllib._compat import MAY_LACK_A_LOCAL_RUNNER
from anyreduce_rllib._filters import merge_states
from anyreduce_rllib._upstream.lifetime_sums import mark_as_counted


class Runners:
    """An Algorithm's env runners, for training and for evaluation."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._is_setting = self._is_training = False
        self._training, self._evaluation = (
            algorithm.env_runner_group,
            algorithm.eval_env_runner_group,
        )
        self._groups = [each for each in (self._training, self._evaluation) if each is not None]
        for group in self._groups:
            self._patch(group)
        for pipeline in self.pipelines().values():
            replace(pipeline, "merge_states", functools.partial(merge_states, pipeline))

    def pipelines(self) -> dict[str, Any]:
        """Return the connectors that hold the state of all training runners, and are saved."""
        algorithm = self._algorithm
        names = COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
        if self._training is None or not getattr(algorithm.config, "is_online", True):
            return {}
        if (runner := self._training.local_env_runner) is None:
            found = algorithm.env_to_module_connector, algorithm.module_to_env_connector
        else:  # A runner of the user's own may have none.
            found = vars(runner).get("_env_to_module"), vars(runner).get("_module_to_env")
        return {name: each for name, each in zip(names, found, strict=True) if each is not None}

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    @contextlib.contextmanager
    def setting(self, *, weights: bool, connectors: bool, steps: bool = False) -> Iterator[None]:
        """Send what the block sets to every runner, in place of what stock would send."""
        if self._is_setting:
            yield
            return
        self._is_setting = True
        try:
            yield
        finally:
            self._is_setting = False
        for group in self._groups:
            if weights:
                source = self._algorithm.learner_group
                group.sync_weights(from_worker_or_learner_group=source, inference_only=True)
            if connectors and (group is self._training or self._evaluation_follows()):
                self._send_connectors(group)
        if steps:
            self._send_step_count()
            mark_as_counted(self._algorithm)

    def set_own_state(self, training: Mapping[str, Any], evaluation: Mapping[str, Any]) -> None:
        """Set the parts of an Algorithm's state that are for its runners alone."""
        if COMPONENT_RL_MODULE in training:
            weights = {COMPONENT_RL_MODULE: training[COMPONENT_RL_MODULE]}
            self._on_each(self._training, lambda runner: runner.set_state(weights))
        if evaluation and self._evaluation is not None:
            own = {name: each for name, each in evaluation.items() if name != WEIGHTS_SEQ_NO}
            self._on_each(self._evaluation, lambda runner: runner.set_state(own))

    def refresh_local_runner(self) -> None:
        """IMPALA and APPO send new weights to remote runners only. get_module() reads this one."""
        algorithm = self._algorithm
        if not isinstance(self._algorithm, IMPALA) or self._training.local_env_runner is None:
            return
        if algorithm.config.num_env_runners:
            weights = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
            state = algorithm.learner_group.get_state(weights, inference_only=True)
            self._training.local_env_runner.set_state(state[COMPONENT_LEARNER])

    def before_evaluation(self) -> None:
        if self._evaluation is not None and self._evaluation_follows():
            self._send_connectors(self._evaluation)

    def _patch(self, group: Any) -> None:
        @patch(group, "sync_weights")
        def sync_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
            if self._is_setting:
                return
            if self._is_training and group is self._training:  # An update has made them newer.
                stock(*args, **kwargs)
                return
            self._on_each(group, _accept_any_weights)
            stock(*args, **kwargs)
            self._on_each(group, _answer)

        @patch(group, "sync_env_runner_states")
        def sync_env_runner_states(stock: Stock, **kwargs: Any) -> None:
            if not self._is_setting:  # It would merge the runners' state into the one that is set.
                stock(**kwargs)

    def _on_each(self, group: Any, function: Callable[[Any], object]) -> None:
        """A runner that is stuck in an episode is not waited for. It makes the call afterwards."""
        timeout = self._algorithm.config.sync_filters_on_rollout_workers_timeout_s
        group.foreach_env_runner(function, timeout_seconds=timeout)

    def _evaluation_follows(self) -> bool:
        config = self._algorithm.evaluation_config
        if MAY_LACK_A_LOCAL_RUNNER:
            return bool(config.broadcast_env_runner_states)
        return bool(config.update_worker_filter_stats)

    def _send_connectors(self, group: Any) -> None:
        state = {name: pipeline.get_state() for name, pipeline in self.pipelines().items()}
        if any(any(each.values()) for each in state.values()):
            self._on_each(group, lambda runner: runner.set_state(state))

    def _send_step_count(self) -> None:
        """Exploration schedules go by it."""
        if self._training is None:
            return
        algorithm, key = self._algorithm, (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME)
        # Older Rays keep it in a metric, which cannot go down.
        self._on_each(self._training, _forget_step_count)
        pipelines = {}
        if self._training.local_env_runner is None:
            pipelines["env_to_module"] = algorithm.env_to_module_connector
            pipelines["module_to_env"] = algorithm.module_to_env_connector
        self._training.sync_env_runner_states(
            config=algorithm.config,
            env_steps_sampled=algorithm.metrics.peek(key, default=0),
            connector_states=[],
            **pipelines,
        )
        # They would also report it as newly sampled.
        self._on_each(self._training, lambda runner: bool(runner.get_metrics()))


def _accept_any_weights(runner: Any) -> None:
    runner._weights_seq_no = 0


def _forget_step_count(runner: Any) -> None:
    runner.metrics.stats.pop(NUM_ENV_STEPS_SAMPLED_LIFETIME, None)


def _answer(_: object) -> None:
    pass
