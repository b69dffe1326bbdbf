"""Connector pieces that each do the work of a run of RLlib's default ones, on the whole batch."""

import abc
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Discrete
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.spaces import space_utils
from ray.rllib.utils.spaces.space_utils import clip_action, unsquash_action

from anyreduce_rllib._fast import distributions
from anyreduce_rllib._fast.copies import map_leaves, to_device, to_host
from anyreduce_rllib._fast.paths import FastPaths, Path, require_alike

Batch = dict[Any, Any]
# What stock's pieces tell each other in `shared_data`.
_ROWS, _HAS_TIME_AXIS = "memorized_map_structure", "_added_single_ts_time_rank"
_NARROWER = {np.dtype(np.int64): np.int32, np.dtype(np.float16): np.float32}
_NARROWER[np.dtype(np.float64)] = np.float32


class Step(NamedTuple):
    """What a piece is given besides the batch, under RLlib's names."""

    rl_module: Any
    episodes: list[Any]
    explore: bool
    shared_data: dict[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Step":
        return cls(given["rl_module"], given["episodes"], given["explore"], given["shared_data"])

    @property
    def is_single_agent(self) -> bool:
        return isinstance(self.episodes[0], SingleAgentEpisode)


class FusedPiece(abc.ABC):
    """Takes the place of a run of stock's pieces.

    Attributes:
        path: Its name in the results.
        replaces: The names of the pieces' classes. Some Rays may lack one.
    """

    path: ClassVar[Path]
    replaces: ClassVar[str]

    def __init__(self, paths: FastPaths, pieces: Sequence[Any], otherwise: Sequence[Any]) -> None:
        self._paths, self._pieces, self._otherwise = paths, pieces, otherwise
        self._key = tuple(pieces)

    @abc.abstractmethod
    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        """Return what a proof must have covered for this call, or nothing to step aside."""

    @abc.abstractmethod
    def run(self, batch: Batch, step: Step) -> Batch: ...

    def __call__(self, *, batch: Batch, **given: Any) -> Batch:
        return self.apply(batch, Step.of(given))

    def apply(self, batch: Batch, step: Step) -> Batch:
        cases = step.episodes and self.cases(batch, step)
        if cases and self._paths.allows(self.path, cases, lambda: self._prove(batch, step)):
            return self.run(batch, step)
        return _run_each(self._otherwise, batch, step)

    def _prove(self, batch: Batch, step: Step) -> None:
        ours, stocks = (step._replace(shared_data=dict(step.shared_data)) for _ in range(2))
        copy: Callable[[], Batch] = lambda: map_leaves(lambda leaf: leaf, batch)  # noqa: E731
        require_alike(
            lambda: self.run(copy(), ours),
            lambda: _run_each(self._pieces, copy(), stocks),
            self._paths.device,
        )
        np.testing.assert_equal(ours.shared_data, stocks.shared_data)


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
        batch[Columns.OBS] = space_utils.batch(
            [each.get_observations(-1) for each in step.episodes]
        )
        step.shared_data[_ROWS] = [each.id_ for each in step.episodes]
        if step.rl_module.is_stateful():
            batch[Columns.OBS] = map_leaves(lambda rows: rows[:, None], batch[Columns.OBS])
            states = [_last_state(each, step.rl_module) for each in step.episodes]
            batch[Columns.STATE_IN] = space_utils.batch(states)
            step.shared_data[_HAS_TIME_AXIS] = True
        return _as_tensors(batch, self._pieces[-1]._device)


class CopyToDevice(FusedPiece):
    """For a batch that stock's pieces have made, as for several agents."""

    path = "copies"
    replaces = "NumpyToTensor"

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        return () if Columns.INFOS in batch else [(self._key, name) for name in batch]

    def run(self, batch: Batch, step: Step) -> Batch:
        return _as_tensors(batch, self._pieces[0]._device)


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
        drawn = _as_arrays(drawn, self._paths.device)
        if any(math.isnan(sum(each[Columns.ACTION_LOGP].flat)) for each in drawn.values()):
            return _run_each(self._pieces, batch, step)  # For stock's error.
        return drawn.get(None, drawn)


class CopyToHost(FusedPiece):
    """For actions that stock's piece or the module itself has chosen."""

    path = "copies"
    replaces = "TensorToNumpy"

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        return [(self._key, name) for name in batch]

    def run(self, batch: Batch, step: Step) -> Batch:
        return _as_arrays(batch, self._paths.device)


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
            actions, space = (
                map_leaves(np.copy, batch[Columns.ACTIONS]),
                limits._action_space_struct,
            )
            if type(space) is not Discrete:
                fit = unsquash_action if limits.normalize_actions else clip_action
                actions = fit(actions, space)
            batch[Columns.ACTIONS_FOR_ENV] = actions
        return batch


class BatchTransitions(FusedPiece):
    """Makes a learner's batch from the one-step episodes that a replay buffer gives."""

    path = "transitions"
    replaces = (
        "AddNextObservationsFromEpisodesToTrainBatch AddColumnsFromEpisodesToTrainBatch "
        "AddTimeDimToBatchAndZeroPad AddStatesFromEpisodesToBatch BatchIndividualItems NumpyToTensor"
    )

    def cases(self, batch: Batch, step: Step) -> Collection[Hashable]:
        if list(batch) != [Columns.OBS] or not step.is_single_agent or step.rl_module.is_stateful():
            return ()
        # A piece of the user's may have added the observations, in any form.
        is_in_order = list(batch[Columns.OBS]) == [(each.id_,) for each in step.episodes]
        kinds = {(len(each), each.is_numpy, *each.extra_model_outputs) for each in step.episodes}
        is_known = is_in_order and len(kinds) == 1 and next(iter(kinds))[:2] == (1, False)
        return [(self._key, *kinds)] if is_known else ()

    def run(self, batch: Batch, step: Step) -> Batch:
        episodes = step.episodes
        columns = {
            Columns.OBS: [item for items in batch[Columns.OBS].values() for item in items],
            Columns.NEXT_OBS: [each.get_observations(1) for each in episodes],
            Columns.ACTIONS: [each.get_actions(0) for each in episodes],
            Columns.REWARDS: [each.get_rewards(0) for each in episodes],
            Columns.TERMINATEDS: [each.is_terminated for each in episodes],
            Columns.TRUNCATEDS: [each.is_truncated for each in episodes],
        }
        for name in episodes[0].extra_model_outputs:
            columns[name] = [each.get_extra_model_outputs(name, 0) for each in episodes]
        step.shared_data[_ROWS] = [each.id_ for each in episodes]
        arrays = {name: space_utils.batch(items) for name, items in columns.items()}
        return {DEFAULT_MODULE_ID: _as_tensors(arrays, self._pieces[-1]._device)}


# The longer runs come first.
OF_A_RUNNER = BatchObservations, PrepareActions, SampleActions, CopyToDevice, CopyToHost
OF_A_LEARNER = (BatchTransitions,)


def split_rows(column: Any) -> Any:
    """RLlib's unbatch(), in a fraction of its time for arrays and plain dicts."""
    if type(column) is np.ndarray:
        return [column[row] for row in range(len(column))]  # An iterator would end by raising.
    if type(column) is dict and column and all(map(_is_plain, column.values())):
        rows = zip(*map(split_rows, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in rows]
    return space_utils.unbatch(column)


def _is_plain(column: Any) -> bool:
    return type(column) is np.ndarray or (type(column) is dict and bool(column))


def _without_time_axis(nest: Any, axis: int = 1) -> Any:
    return map_leaves(lambda each: each.squeeze(axis), nest)


def _run_each(pieces: Sequence[Any], batch: Batch, step: Step) -> Batch:
    for piece in pieces:
        batch = piece(batch=batch, **step._asdict())
    return batch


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


def _as_tensors(batch: Batch, device: Any) -> Any:
    tensors = map_leaves(_as_tensor, batch)
    return to_device(tensors, torch.device(device)) if device else tensors


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)


def _as_arrays(batch: Batch, device: torch.device) -> Any:
    return map_leaves(_as_array, batch if device.type == "cpu" else to_host(batch))


def _as_array(tensor: Any) -> Any:
    if not (isinstance(tensor, torch.Tensor) and tensor.ndim):
        return convert_to_numpy(tensor)
    array = tensor.numpy(force=True)
    return array.astype(_NARROWER.get(array.dtype, array.dtype))  # A module may reuse its own.
