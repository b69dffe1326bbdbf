"""Keeps the env runners' copies of the weights and the connectors' state up to date.

Stock's runners ignore weights whose sequence number is not higher than their own. Newer Rays also
drop a state for a remote runner that is still setting the one before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import ray
import tree
from ray.exceptions import RayError
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import (
    COMPONENT_ENV_TO_MODULE_CONNECTOR,
    COMPONENT_LEARNER,
    COMPONENT_MODULE_TO_ENV_CONNECTOR,
    COMPONENT_RL_MODULE,
)
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    LEARNER_RESULTS,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
    WEIGHTS_SEQ_NO,
)

from anyreduce._adapter import Stock, named_arguments, patch, replace
from anyreduce_rllib._compat import MAY_LACK_A_LOCAL_RUNNER, MERGES_SUMS_BY_ID, SQUARES
from anyreduce_rllib._fast.paths import Path, paths_of
from anyreduce_rllib._fast.weights import sync_local_weights
from anyreduce_rllib._resources import is_online
from anyreduce_rllib._runner import (
    accept_any_weights,
    forget_step_count,
    move_modules,
)
from anyreduce_rllib._settings import Settings

State = dict[Any, Any]


class Runners:
    """An Algorithm's env runners, for training and for evaluation."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._is_setting = self._is_training = False
        self._training = algorithm.env_runner_group
        self._has_fast_paths = Settings.of(algorithm.config).fast_paths
        self._paths_of_a_runner: set[Path] = set()
        self._question: Any = None
        self._evaluation = algorithm.eval_env_runner_group
        self._groups = [each for each in (self._training, self._evaluation) if each is not None]
        for group in self._groups:
            self._patch(group)
        for pipeline in self.pipelines().values():
            replace(pipeline, "merge_states", functools.partial(merge_states, pipeline))
        configs = algorithm.config, algorithm.evaluation_config
        if any(each.num_gpus_per_env_runner for each in configs):
            patch(algorithm, "add_module")(self._add_module)

    def pipelines(self) -> dict[str, Any]:
        """Return the connectors that hold the state of all training runners, and are saved."""
        algorithm = self._algorithm
        names = COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
        if self._training is None or not is_online(algorithm.config):
            return {}
        if (runner := self._training.local_env_runner) is None:
            found = algorithm.env_to_module_connector, algorithm.module_to_env_connector
        else:  # A runner of the user's own may have none. The table checks that stock's have.
            found = vars(runner).get("_env_to_module"), vars(runner).get("_module_to_env")
        return {name: each for name, each in zip(names, found, strict=True) if each is not None}

    def training(self) -> contextlib.ExitStack:
        return replace(self, "_is_training", True)

    @contextlib.contextmanager
    def setting(self, *, weights: bool, connectors: bool, steps: bool = False) -> Iterator[None]:
        """Send what the block sets to every runner, in place of what stock would send."""
        if self._is_setting:
            yield
            return
        with replace(self, "_is_setting", True):
            yield
        for group in self._groups:
            if weights:
                source = self._algorithm.learner_group
                group.sync_weights(from_worker_or_learner_group=source, inference_only=True)
            if connectors and (group is self._training or self._evaluation_follows()):
                self._send_connectors(group)
        if steps:
            self._send_step_count()
            self._mark_sums_as_counted()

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

    def fast_paths(self) -> set[Path]:
        """Return those that have served the runners. A busy runner's last answer stands."""
        if (group := self._training) is None:
            return set()
        if not (healthy := group.healthy_worker_ids()):
            owners = group, group.local_env_runner or group
            return {path for each in owners for path in paths_of(each).take_used()}
        # Not by foreach_env_runner(), which would report a busy runner as dropped.
        actor = group._worker_manager.actors()[healthy[0]]
        self._question = self._question or actor.apply.remote(lambda r: paths_of(r).take_used())
        if ray.wait([self._question], timeout=0 if isinstance(self._algorithm, IMPALA) else 1)[0]:
            answer, self._question = self._question, None
            with contextlib.suppress(RayError):  # The next step will find that runner lost.
                self._paths_of_a_runner = ray.get(answer)
        return self._paths_of_a_runner

    def send_filters(self) -> None:
        """Bring the evaluation's runners up to date, before they start."""
        if self._evaluation is not None and self._evaluation_follows():
            self._send_connectors(self._evaluation)

    def after_restart(self) -> None:
        """Send the weights under a new number. Runners ignore one that they have passed."""
        runners, learners = self._training, self._algorithm.learner_group
        newest = max(runners.foreach_env_runner(lambda runner: runner._weights_seq_no), default=0)

        def advance(learner: Any) -> None:
            learner._weights_seq_no = max(learner._weights_seq_no, newest + 1)

        learners.manager.foreach_actor(advance)
        runners.sync_weights(from_worker_or_learner_group=learners, inference_only=True)
        self._mark_sums_as_counted()

    def _add_module(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Move the module to each runner's GPU. Stock leaves it behind."""
        spec = stock(*args, **kwargs)
        for group in self._groups:
            group.foreach_env_runner(move_modules)
        return spec

    def _patch(self, group: Any) -> None:
        @patch(group, "sync_weights")
        def sync_weights(stock: Stock, *args: Any, **kwargs: Any) -> None:
            if self._is_setting:
                return
            if self._is_training and group is self._training:  # An update has made them newer.
                if self._has_fast_paths:
                    sync_local_weights(paths_of(group), stock, named_arguments(stock, args, kwargs))
                else:
                    stock(*args, **kwargs)
                return
            self._on_each(group, accept_any_weights)
            stock(*args, **kwargs)
            self._on_each(group, lambda _: None)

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
        algorithm = self._algorithm
        # Older Rays keep it in a metric, which cannot go down.
        self._on_each(self._training, forget_step_count)
        pipelines = {}
        if self._training.local_env_runner is None:
            pipelines["env_to_module"] = algorithm.env_to_module_connector
            pipelines["module_to_env"] = algorithm.module_to_env_connector
        self._training.sync_env_runner_states(
            config=algorithm.config,
            env_steps_sampled=steps_sampled(algorithm),
            connector_states=[],
            **pipelines,
        )
        # They would also report it as newly sampled.
        self._on_each(self._training, lambda runner: bool(runner.get_metrics()))

    def _mark_sums_as_counted(self) -> None:
        """Keep some Rays from counting a learner's or runner's lifetime sums again, once set."""
        if not MERGES_SUMS_BY_ID:
            return
        learners, runners = self._algorithm.learner_group, self._training
        parts = {
            LEARNER_RESULTS: [each.get() for each in learners.foreach_learner(_sums)],
            ENV_RUNNER_RESULTS: runners.foreach_env_runner(_sums) if runners else [],
        }
        totals = dict(tree.flatten_with_path(self._algorithm.metrics.stats))
        for key, of_each in parts.items():
            for path, identity, value in (each for sums in of_each for each in sums):
                if (key, *path) in totals:
                    totals[(key, *path)]._prev_merge_values[identity] = value


def steps_sampled(algorithm: Any) -> Any:
    return algorithm.metrics.peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0)


def _sums(owner: Any) -> list[tuple[Any, str, Any]]:
    return [
        (path, stats.id_, stats.peek())
        for path, stats in tree.flatten_with_path(owner.metrics.stats)
        if stats._reduce_method == "sum" and not stats._clear_on_reduce
    ]


def merge_states(pipeline: Any, states: Sequence[Mapping[str, State]]) -> dict[str, State]:
    """Merge the connector states of remote env runners, which stock gets wrong in three ways.

    It hands a state to the wrong connector if one without state comes first. Older Rays count a
    MeanStdFilter's earlier observations again at each merge, and newer ones pull its mean to zero.
    """
    merged = {}
    for connector in pipeline.connectors:
        name = type(connector).__name__
        if not (own := [state[name] for state in states if name in state]):
            continue
        if type(connector).merge_states is MeanStdFilter.merge_states:
            merged[name] = {
                agent: _merge_filters([each[agent] for each in own]) for agent in own[0]
            }
            connector.set_state(merged[name])
        elif state := connector.merge_states(own):
            merged[name] = state
    return merged


def _merge_filters(filters: Sequence[State]) -> State:
    leaves = zip(*(each["running_stats"] for each in filters), strict=True)
    stats = [_average(list(map(RunningStat.from_state, leaf))).to_state() for leaf in leaves]
    return filters[0] | {"running_stats": stats}


def _average(parts: Sequence[Any]) -> Any:
    """Return the statistics of all parts, with the count of an average one.

    Each part holds the last merge and its own new observations. So with that count, the earlier
    observations weigh as much as the new ones at the next merge, and none need telling apart.
    """
    merged: Any = RunningStat(parts[0].shape)
    if total := sum(each.num_pushes for each in parts):
        mean = sum(each.num_pushes * each.mean_array for each in parts) / total
        within = sum(vars(each)[SQUARES] for each in parts)
        between = sum(each.num_pushes * (each.mean_array - mean) ** 2 for each in parts)
        merged.num_pushes, merged.mean_array = total / len(parts), np.asarray(mean)
        setattr(merged, SQUARES, np.asarray((within + between) / len(parts)))
    return merged
