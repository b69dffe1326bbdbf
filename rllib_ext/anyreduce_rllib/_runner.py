"""What runs in an env runner: in its own actor, or in the driver for the local one."""

from typing import Any

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from anyreduce._adapter import Stock
from anyreduce_rllib._placement import place_env_runner
from anyreduce_rllib._settings import opted_in


def get_device(stock: Stock, config: AlgorithmConfig, num_gpus_requested: float = 1) -> Any:
    """RLlib passes the GPUs that Ray reserved for the runner, which are 0 for the local one."""
    return (place_env_runner if opted_in(config) else stock)(config, num_gpus_requested)


def move_modules(runner: Any) -> None:
    for module in runner.module.values() if runner.module is not None else ():
        if isinstance(module, torch.nn.Module):
            module.to(runner._device)


def accept_any_weights(runner: Any) -> None:
    runner._weights_seq_no = 0


def forget_step_count(runner: Any) -> None:
    runner.metrics.stats.pop(NUM_ENV_STEPS_SAMPLED_LIFETIME, None)
