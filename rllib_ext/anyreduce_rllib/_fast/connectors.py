"""Connector pieces that each do the work of a run of RLlib's default ones, on the whole batch."""

import math
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces import space_utils
from ray.rllib.utils.spaces.space_utils import clip_action, unsquash_action

from anyreduce_rllib._fast import distributions
from anyreduce_rllib._fast.batches import Batch, as_arrays, as_tensors, map_leaves, split_rows
from anyreduce_rllib._fast.fused_piece import FusedPiece, Step, run_each

# What stock's pieces tell each other in `shared_data`.
_ROWS, _HAS_TIME_AXIS = "memorized_map_structure", "_added_single_ts_time_rank"


class BatchObservations(FusedPiece):
    """Makes the module's batch from each episode's last observation and state."""

    path = "observations"
    replaces = (
        "AddObservationsFromEpisodesToBatch AddTimeDimToBatchAndZeroPad "
        "AddStatesFromEpisodesToBatch BatchIndividualItems NumpyToTensor"
    )

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        if batch or step.rl_module is None or not step.is_single_agent:
            return ()
        return [(self._key, step.rl_module.is_stateful(), step.episodes[0].t == 0)]

    def run(self, batch: Batch, step: Step) -> Batch:
        observations = [each.get_observations(-1) for each in step.episodes]
        batch[Columns.OBS] = space_utils.batch(observations)
        step.shared_data[_ROWS] = [each.id_ for each in step.episodes]
        if step.rl_module.is_stateful():
            batch[Columns.OBS] = map_leaves(lambda rows: rows[:, None], batch[Columns.OBS])
            states = [_last_state(each, step.rl_module) for each in step.episodes]
            batch[Columns.STATE_IN] = space_utils.batch(states)
            step.shared_data[_HAS_TIME_AXIS] = True
        return as_tensors(batch, self._pieces[-1]._device)


class CopyToDevice(FusedPiece):
    """For a batch that stock's pieces have made, as for several agents."""

    path = "copies"
    replaces = "NumpyToTensor"

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        parts = batch, *(each for each in batch.values() if type(each) is dict)
        has_infos = any(Columns.INFOS in each for each in parts)  # Those stay as they are.
        return () if has_infos else [(self._key, name) for name in batch]

    def run(self, batch: Batch, step: Step) -> Batch:
        return as_tensors(batch, self._pieces[0]._device)


class SampleActions(FusedPiece):
    """Draws each module's actions, and brings all of its outputs to the host."""

    path = "action_sampling"
    replaces = "GetActions TensorToNumpy"

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        if not step.explore:
            return ()
        kinds = [_distribution_of(*each) for each in _outputs_of_modules(batch, step).values()]
        return [(self._key, kind) for kind in kinds] if all(kinds) else ()

    def run(self, batch: Batch, step: Step) -> Batch:
        drawn = {}
        for key, (outputs, module) in _outputs_of_modules(batch, step).items():
            distribution = _distribution_of(outputs, module)(outputs[Columns.ACTION_DIST_INPUTS])
            actions = distribution.sample()
            chosen = {Columns.ACTIONS: actions, Columns.ACTION_LOGP: distribution.logp(actions)}
            drawn[key] = outputs | chosen
        drawn = as_arrays(drawn, self._paths.device)
        if any(math.isnan(sum(each[Columns.ACTION_LOGP].flat)) for each in drawn.values()):
            return run_each(self._pieces, batch, step)  # For stock's error.
        return drawn.get(None, drawn)


class CopyToHost(FusedPiece):
    """For actions that stock's piece or the module itself has chosen."""

    path = "copies"
    replaces = "TensorToNumpy"

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        return [(self._key, name) for name in batch]

    def run(self, batch: Batch, step: Step) -> Batch:
        return as_arrays(batch, self._paths.device)


class PrepareActions(FusedPiece):
    """Scales or clips the actions for the environments, and splits the other columns into rows."""

    path = "actions"
    replaces = (
        "UnBatchToIndividualItems RemoveSingleTsTimeRankFromBatch NormalizeAndClipActions "
        "ListifyDataForVectorEnv"
    )

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        rows, limits = step.shared_data.get(_ROWS), self._pieces[-2]
        if not (type(rows) is list and len(rows) == len(step.episodes)):
            return ()
        has_time_axis = step.shared_data.get(_HAS_TIME_AXIS)
        return [(self._key, has_time_axis, limits.normalize_actions, limits.clip_actions, *batch)]

    def run(self, batch: Batch, step: Step) -> Batch:
        limits = self._pieces[-2]
        has_time_axis = step.shared_data.get(_HAS_TIME_AXIS)
        for name, column in batch.items():
            if name == Columns.ACTIONS:
                batch[name] = _without_time_axis(column) if has_time_axis else column
            elif has_time_axis and name != Columns.STATE_OUT:
                batch[name] = [_without_time_axis(row, axis=0) for row in split_rows(column)]
            else:
                batch[name] = split_rows(column)
        if limits.normalize_actions or limits.clip_actions:
            actions = map_leaves(np.copy, batch[Columns.ACTIONS])
            space = limits._action_space_struct
            if type(space) is not Discrete:
                fit = unsquash_action if limits.normalize_actions else clip_action
                actions = fit(actions, space)
            batch[Columns.ACTIONS_FOR_ENV] = actions
        return batch


class BatchTransitions(FusedPiece):
    """Makes a learner's batch from the one-step episodes that a replay buffer gives."""

    path = "transitions"
    replaces = (
        "AddColumnsFromEpisodesToTrainBatch AddTimeDimToBatchAndZeroPad "
        "AddStatesFromEpisodesToBatch BatchIndividualItems NumpyToTensor"
    )

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        if list(batch) != [Columns.OBS, Columns.NEXT_OBS] or not step.is_single_agent:
            return ()
        kinds = {(len(each), each.is_numpy, *each.extra_model_outputs) for each in step.episodes}
        if [kind[:2] for kind in kinds] != [(1, False)] or step.rl_module.is_stateful():
            return ()
        # A piece of the user's may have added the observations, in any form.
        ids = [(each.id_,) for each in step.episodes]
        is_in_order = all(type(each) is dict and list(each) == ids for each in batch.values())
        return [(self._key, *kinds)] if is_in_order else ()

    def run(self, batch: Batch, step: Step) -> Batch:
        episodes = step.episodes
        columns = {name: [item for (item,) in each.values()] for name, each in batch.items()}
        columns |= {
            Columns.ACTIONS: [each.get_actions(0) for each in episodes],
            Columns.REWARDS: [each.get_rewards(0) for each in episodes],
            Columns.TERMINATEDS: [each.is_terminated for each in episodes],
            Columns.TRUNCATEDS: [each.is_truncated for each in episodes],
        }
        for name in episodes[0].extra_model_outputs:
            columns[name] = [each.get_extra_model_outputs(name, 0) for each in episodes]
        step.shared_data[_ROWS] = [each.id_ for each in episodes]
        arrays = {name: space_utils.batch(items) for name, items in columns.items()}
        return {DEFAULT_MODULE_ID: as_tensors(arrays, self._pieces[-1]._device)}


# The longer runs come first.
OF_A_RUNNER = BatchObservations, PrepareActions, SampleActions, CopyToDevice, CopyToHost
OF_A_LEARNER = (BatchTransitions,)


def _without_time_axis(nest: Any, axis: int = 1) -> Any:
    return map_leaves(lambda each: each.squeeze(axis), nest)


def _last_state(episode: Any, module: Any) -> Any:
    if episode.t == 0 or Columns.STATE_OUT not in episode.extra_model_outputs:
        return convert_to_numpy(module.get_initial_state())
    return episode.get_extra_model_outputs(Columns.STATE_OUT, -1)


def _outputs_of_modules(batch: Batch, step: Step) -> dict[str | None, tuple[Batch, Any]]:
    if step.is_single_agent:
        return {None: (batch, step.rl_module)}
    return {name: (outputs, step.rl_module[name]) for name, outputs in batch.items()}


def _distribution_of(outputs: Batch, module: Any) -> Any:
    logits = outputs.get(Columns.ACTION_DIST_INPUTS)
    if logits is None or Columns.ACTIONS in outputs or Columns.ACTION_LOGP in outputs:
        return None
    return distributions.in_place_of(module.get_exploration_action_dist_cls(), logits)
