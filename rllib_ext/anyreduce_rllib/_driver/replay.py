"""Saves and restores an Algorithm's replay buffer, which the new API stack leaves out."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

from gymnasium.spaces import Dict
from ray import cloudpickle
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.multi_agent_episode_buffer import MultiAgentEpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.multi_agent_prioritized_episode_buffer import (
    MultiAgentPrioritizedEpisodeReplayBuffer,
)

from anyreduce._adapter import announce, patch
from anyreduce_rllib._stored_state import left_out_on_error

WARM_UP = "num_steps_sampled_before_learning_starts"
STORE_BUFFER = "store_buffer_in_checkpoints"
_TREE_INDICES = "_sample_idx_to_tree_idx"  # Stock leaves it out, and eviction then fails.


class Replay:
    """An Algorithm's replay buffer, if it has one, and the warm-up that fills it."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._is_refilling = False
        if isinstance(self._buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
            patch(self._buffer, "sample")(_sample)

    def save(self, *, always: bool) -> dict[str, Any]:
        is_wanted = always or self._algorithm.config.get(STORE_BUFFER, False)
        if self._buffer is None or not is_wanted:
            return {}
        with left_out_on_error("the replay buffer"):
            return {"replay_buffer": _save(self._buffer) | {"refilling": self._is_refilling}}
        return {}

    def load(self, saved: Mapping[str, Any]) -> None:
        if (buffer := self._buffer) is None:
            return
        steps = hasattr(buffer, "get_added_timesteps") and self._algorithm.config.get(WARM_UP, 0)
        if stored := saved.get("replay_buffer"):
            _load(buffer, stored)
            self._is_refilling = stored["refilling"]
        elif steps and self._algorithm.iteration and not len(buffer):
            self._is_refilling = True
            announce(
                f"anyreduce: the checkpoint has no replay buffer, so learning resumes after "
                f"{steps} new steps. To save it, set store_buffer_in_checkpoints=True."
            )

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Put off learning until the buffer has refilled. Stock counts from the run's start."""
        settings = vars(self._algorithm.config)  # It is frozen.
        steps = settings.get(WARM_UP, 0)
        self._is_refilling = self._is_refilling and self._added() < steps
        if not self._is_refilling:
            yield
            return
        settings[WARM_UP] = math.inf
        try:
            yield
        finally:
            settings[WARM_UP] = steps

    @property
    def _buffer(self) -> Any:
        """CQL and DreamerV3 never fill the usual one. DreamerV3 has its own, as a subclass may."""
        if (algorithm := self._algorithm).config.is_offline:
            return None
        return vars(algorithm).get("replay_buffer", algorithm.local_replay_buffer)

    def _added(self) -> int:
        buffer = self._buffer
        by_agent = self._algorithm.config.count_steps_by == "agent_steps"
        if by_agent and hasattr(buffer, "get_added_agent_timesteps"):
            return int(buffer.get_added_agent_timesteps())
        return int(buffer.get_added_timesteps())


def _sample(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Make the TD errors of a multi-agent batch fit the transitions that were sampled."""
    # A frozen module gets no priorities, nor does a batch whose update was cut short.
    stock.__self__._module_to_last_sampled_indices.clear()
    episodes = stock(*args, **kwargs)
    for number, episode in enumerate(episodes):  # Connectors group the rows by this id.
        episode.multi_agent_episode_id = f"{episode.multi_agent_episode_id}_{number}"
    return episodes


def _save(buffer: Any) -> dict[str, Any]:
    if isinstance(buffer, MultiAgentEpisodeReplayBuffer):
        for episode in cast(list[MultiAgentEpisode], buffer.episodes):
            _narrow_spaces(episode)
    indices = getattr(buffer, _TREE_INDICES, {})
    state = _copy(buffer.get_state())
    return {"state": state, "layout": _layout(buffer), "tree_indices": list(indices.items())}


def _load(buffer: Any, saved: Mapping[str, Any]) -> None:
    saved = _copy(saved)
    if isinstance(buffer, EpisodeReplayBuffer) and saved["layout"] != _layout(buffer):
        # Its indices and priorities would not fit.
        for state in saved["state"]["episodes"]:
            kind: Any = MultiAgentEpisode if "agent_episodes" in state else SingleAgentEpisode
            buffer.add([kind.from_state(state)])
        return
    buffer.set_state(saved["state"])
    if hasattr(buffer, _TREE_INDICES):
        setattr(buffer, _TREE_INDICES, dict(saved["tree_indices"]))
    if hasattr(buffer, "sampled_timesteps_per_module"):  # Stock has made its default a list.
        buffer.sampled_timesteps_per_module = defaultdict(int, buffer.sampled_timesteps_per_module)


def _narrow_spaces(episode: MultiAgentEpisode) -> None:
    """MeanStdFilter gives each agent the space of all, on which older Rays' get_state() fails."""
    for agent_id, own in episode.agent_episodes.items():
        if isinstance(space := own.observation_space, Dict) and agent_id in space.spaces:
            first = own.get_observations(0)
            if not (isinstance(first, Mapping) and agent_id in first):
                own.observation_space = space[agent_id]


def _copy(state: Any) -> Any:
    """Copy the lists and dicts, which a buffer changes in place, but not the arrays in them."""
    arrays: list[Any] = []
    data = cloudpickle.dumps(state, protocol=5, buffer_callback=arrays.append)
    return cloudpickle.loads(data, buffers=arrays)


def _layout(buffer: object) -> list[Any]:
    """By name, as elsewhere here: a user's buffer may be a copy of stock's, and no subclass."""
    return [type(buffer).__name__, *(getattr(buffer, key, None) for key in ("capacity", "_alpha"))]
