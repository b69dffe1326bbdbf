"""RLlib's replay buffers, and what their get_state() and set_state() leave out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Dict
from ray import cloudpickle
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer
from ray.rllib.utils.replay_buffers.multi_agent_prioritized_episode_buffer import (
    MultiAgentPrioritizedEpisodeReplayBuffer,
)

from anyreduce._adapter import Stock, patch

_TREE_INDICES = "_sample_idx_to_tree_idx"  # Without it, prioritized multi-agent eviction fails.


def buffer_of(algorithm: Any) -> Any:
    """CQL and DreamerV3 never fill the usual one. The latter has one of its own."""
    if algorithm.config.is_offline:
        return None
    return vars(algorithm).get("replay_buffer", getattr(algorithm, "local_replay_buffer", None))


def save(buffer: Any) -> dict[str, Any]:
    for episode in getattr(buffer, "episodes", ()):
        if isinstance(episode, MultiAgentEpisode):
            _narrow_spaces(episode)
    return {
        "state": _copy(buffer.get_state()),
        "layout": _layout(buffer),
        "tree_indices": list(getattr(buffer, _TREE_INDICES, {}).items()),
    }


def load(buffer: Any, saved: Mapping[str, Any]) -> None:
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


def keep_samples_in_order(buffer: Any) -> None:
    """Make the TD errors of a multi-agent batch fit the transitions that were sampled for it."""
    if not isinstance(buffer, MultiAgentPrioritizedEpisodeReplayBuffer):
        return

    @patch(buffer, "sample")
    def sample(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        # A frozen module gets no priorities, nor does a batch whose update was cut short.
        buffer._module_to_last_sampled_indices.clear()
        episodes = stock(*args, **kwargs)
        for number, episode in enumerate(episodes):  # Connectors group the rows by this id.
            episode.multi_agent_episode_id = f"{episode.multi_agent_episode_id}_{number}"
        return episodes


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


def _layout(buffer: Any) -> list[Any]:
    return [
        type(buffer).__name__,
        getattr(buffer, "capacity", None),
        getattr(buffer, "_alpha", None),
    ]
