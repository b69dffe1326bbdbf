"""What runs in an env runner: in its own actor, or in the driver for the local one."""

from types import MethodType
from typing import Any

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from anyreduce._adapter import Stock, replace
from anyreduce_rllib._fast.batches import split_rows
from anyreduce_rllib._fast.metrics import speed_up
from anyreduce_rllib._fast.paths import ACTIVE, paths_of, require_alike
from anyreduce_rllib._placement import place_env_runner
from anyreduce_rllib._settings import Settings, opted_in


def get_device(stock: Stock, config: AlgorithmConfig, num_gpus_requested: float = 1) -> Any:
    """RLlib passes the GPUs that Ray reserved for the runner, which are 0 for the local one."""
    return (place_env_runner if opted_in(config) else stock)(config, num_gpus_requested)


def init(stock: Stock, runner: Any, *args: Any, **kwargs: Any) -> None:
    """Patch the instance. An actor's class has copies of its methods, from before our import."""
    stock(runner, *args, **kwargs)
    is_known = isinstance(runner, SingleAgentEnvRunner | MultiAgentEnvRunner)
    if is_known and opted_in(runner.config) and Settings.of(runner.config).fast_paths:
        replace(runner, "sample", MethodType(sample, runner))


def sample(runner: Any, *args: Any, **kwargs: Any) -> Any:
    speed_up(paths := paths_of(runner), runner.metrics)
    with paths.active():
        return type(runner).sample(runner, *args, **kwargs)


def unbatch(stock: Stock, column: Any) -> Any:
    """Split the observations or the actions of a step into one for each environment."""

    def prove() -> None:
        require_alike(lambda: split_rows(column), lambda: stock(column))

    is_allowed = (paths := ACTIVE.get()) and paths.allows("unbatching", [column.__class__], prove)
    return split_rows(column) if is_allowed else stock(column)


def move_modules(runner: Any) -> None:
    for module in runner.module.values() if runner.module is not None else ():
        if isinstance(module, torch.nn.Module):
            module.to(runner._device)


def accept_any_weights(runner: Any) -> None:
    runner._weights_seq_no = 0


def forget_step_count(runner: Any) -> None:
    runner.metrics.stats.pop(NUM_ENV_STEPS_SAMPLED_LIFETIME, None)
