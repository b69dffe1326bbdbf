"""RLlib's replay buffers, and what their get_state() and set_state() leave out."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

_TREE_INDICES = "_sample_idx_to_tree_idx"  # Without it, prioritized multi-agent eviction fails.


def buffer_of(algorithm: Any) -> Any:
    """CQL and DreamerV3 never fill the usual one. The latter has one of its own."""
    if algorithm.config.is_offline:
        return None
    return vars(algorithm).get("replay_buffer", getattr(algorithm, "local_replay_buffer", None))


def save(buffer: Any) -> dict[str, Any]:
    return {
        "state": buffer.get_state(),
        "layout": _layout(buffer),
        "tree_indices": list(getattr(buffer, _TREE_INDICES, {}).items()),
    }


def load(buffer: Any, saved: Mapping[str, Any]) -> None:
    if isinstance(buffer, EpisodeReplayBuffer) and saved["layout"] != _layout(buffer):
        # Its indices and priorities would not fit.
        for state in saved["state"]["episodes"]:
            kind: Any = MultiAgentEpisode if "agent_episodes" in state else SingleAgentEpisode
            buffer.add([kind.from_state(state)])
        return
    buffer.set_state(saved["state"])
    if hasattr(buffer, _TREE_INDICES):
        getattr(buffer, _TREE_INDICES).update(saved["tree_indices"])
    if hasattr(buffer, "sampled_timesteps_per_module"):  # Stock has made its default a list.
        buffer.sampled_timesteps_per_module = defaultdict(int, buffer.sampled_timesteps_per_module)
    forget_last_sample(buffer)


def forget_last_sample(buffer: Any) -> None:
    """Expect no priorities for a batch whose update was cut short."""
    getattr(buffer, "_module_to_last_sampled_indices", {}).clear()


def _layout(buffer: Any) -> list[Any]:
    return [
        type(buffer).__name__,
        getattr(buffer, "capacity", None),
        getattr(buffer, "_alpha", None),
    ]
