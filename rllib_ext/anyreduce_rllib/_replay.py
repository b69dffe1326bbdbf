"""Saves and restores an Algorithm's replay buffer, which the new API stack leaves out."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_AGENT_STEPS_SAMPLED_LIFETIME,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from anyreduce._adapter import announce
from anyreduce_rllib._upstream import replay_buffers

_WARM_UP = "num_steps_sampled_before_learning_starts"


class Replay:
    """An Algorithm's replay buffer, if it has one, and the warm-up that fills it."""

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self._began_at = 0  # The steps that had been sampled when the buffer began to fill.

    def save(self, *, always: bool) -> dict[str, Any]:
        buffer = replay_buffers.buffer_of(self._algorithm)
        if buffer is None or not (
            always or self._algorithm.config.get("store_buffer_in_checkpoints", False)
        ):
            return {}
        return {"replay_buffer": replay_buffers.save(buffer) | {"began_at": self._began_at}}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Call this once the Algorithm has its restored count of steps."""
        if (buffer := replay_buffers.buffer_of(self._algorithm)) is None:
            return
        if stored := saved.get("replay_buffer"):
            replay_buffers.load(buffer, stored)
            self._began_at = stored["began_at"]
        elif not len(buffer):
            self._began_at = self._sampled()
            if self._began_at and (steps := self._algorithm.config.get(_WARM_UP, 0)):
                announce(
                    f"anyreduce: the checkpoint has no replay buffer, so learning resumes after "
                    f"{steps} new steps. To save it, set store_buffer_in_checkpoints=True."
                )

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Count the warm-up from when the buffer began to fill, and not from the run's start."""
        settings = vars(self._algorithm.config)  # It is frozen.
        if not (self._began_at and (steps := settings.get(_WARM_UP))):
            yield
            return
        settings[_WARM_UP] = steps + self._began_at
        try:
            yield
        finally:
            settings[_WARM_UP] = steps

    def _sampled(self) -> int:
        peek = self._algorithm.metrics.peek
        if self._algorithm.config.count_steps_by == "agent_steps":
            by_agent = peek((ENV_RUNNER_RESULTS, NUM_AGENT_STEPS_SAMPLED_LIFETIME), default={})
            return int(sum(by_agent.values()))
        return int(peek((ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0))
