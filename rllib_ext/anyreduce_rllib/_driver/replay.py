"""Saves and restores an Algorithm's replay buffer, which the new API stack leaves out."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from anyreduce._adapter import announce
from anyreduce_rllib._extra_state import left_out_on_error
from anyreduce_rllib._upstream import replay_buffers

_WARM_UP = "num_steps_sampled_before_learning_starts"


class Replay:
    """An Algorithm's replay buffer, if it has one, and the warm-up that fills it."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._is_refilling = False
        replay_buffers.keep_samples_in_order(replay_buffers.buffer_of(algorithm))

    def save(self, *, always: bool) -> dict[str, Any]:
        buffer = replay_buffers.buffer_of(self._algorithm)
        is_wanted = always or self._algorithm.config.get("store_buffer_in_checkpoints", False)
        if buffer is None or not is_wanted:
            return {}
        with left_out_on_error("the replay buffer"):
            saved = replay_buffers.save(buffer)
            return {"replay_buffer": saved | {"refilling": self._is_refilling}}
        return {}

    def load(self, saved: Mapping[str, Any]) -> None:
        if (buffer := replay_buffers.buffer_of(self._algorithm)) is None:
            return
        steps = hasattr(buffer, "get_added_timesteps") and self._algorithm.config.get(_WARM_UP, 0)
        if stored := saved.get("replay_buffer"):
            replay_buffers.load(buffer, stored)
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
        steps = settings.get(_WARM_UP, 0)
        self._is_refilling = self._is_refilling and self._added() < steps
        if not self._is_refilling:
            yield
            return
        settings[_WARM_UP] = math.inf
        try:
            yield
        finally:
            settings[_WARM_UP] = steps

    def _added(self) -> int:
        buffer = replay_buffers.buffer_of(self._algorithm)
        by_agent = self._algorithm.config.count_steps_by == "agent_steps"
        if by_agent and hasattr(buffer, "get_added_agent_timesteps"):
            return int(buffer.get_added_agent_timesteps())
        return int(buffer.get_added_timesteps())
