"""The public functions."""

import os
from pathlib import Path
from typing import TypeVar

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.train import Checkpoint

from anyreduce import AnyReduceError, OptionError, Plan
from anyreduce._adapter import (
    DEFAULT_TIMEOUT,
    RAY,
    DeviceLike,
    TimeoutLike,
    parse_device,
    refuse_unknown,
    warn_if_untested,
)
from anyreduce_rllib._hooks import plan_of_learners
from anyreduce_rllib._restore import as_checkpoint, forget_hardware, read
from anyreduce_rllib._settings import Settings, opted_in, store

Config = TypeVar("Config", bound=AlgorithmConfig)


def configure(
    config: Config,
    device: DeviceLike | None = None,
    backend: str = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = DEFAULT_TIMEOUT,
    **unknown: object,
) -> Config:
    """Opt `config` in, and return it. Its other settings may come before or after this call.

    Each option can also be a search space of Tune's, such as `tune.grid_search([...])`.

    Args:
        config: Changed in place, as by its own methods. It keeps `num_learners`.
        device: None to follow `num_gpus_per_learner` and `local_gpu_idx`, "auto" for the best one
            present, "cpu", "cuda" for one GPU each, or one GPU such as "cuda:1".
        backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
        reduction: Where sums are made: "auto", "cpu", "first_gpu", "sharded" or "hierarchical".
        timeout: How long a learner waits for another, in seconds or as a timedelta.
    """
    if not isinstance(config, AlgorithmConfig):
        raise OptionError(
            f"configure() takes an AlgorithmConfig, such as PPOConfig(), not {config!r:.80}."
        )
    given = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    store(config, {**given, **unknown})
    warn_if_untested(RAY)
    return config


def plan_of(algo: Algorithm | LearnerGroup) -> Plan:
    """Return the Plan of `algo`'s learners: where they run, over which backend, and why."""
    plan = plan_of_learners(getattr(algo, "learner_group", algo))
    if plan is None:
        raise AnyReduceError(
            f"This {type(algo).__name__} has no plan. Pass its config to "
            "anyreduce_rllib.configure(), and then pass what build_algo() returns to plan_of()."
        )
    return plan


def restore(
    path: str | os.PathLike[str] | Checkpoint,
    device: DeviceLike = "auto",
    num_learners: int | None = None,
    *,
    num_env_runners: int | None = None,
    backend: str = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = None,
    **unknown: object,
) -> Algorithm:
    """Resume a checkpoint on this machine, whatever it was made on. Stock RLlib's will do.

    Args:
        path: The checkpoint. It is unpickled, so it must come from someone you trust.
        device: As for `configure()`. The checkpoint's own GPU settings are set aside.
        num_learners: None keeps the checkpoint's.
        num_env_runners: None keeps the checkpoint's.
        backend: As for `configure()`.
        reduction: As for `configure()`.
        timeout: As for `configure()`. None keeps the checkpoint's.
    """
    counts = {"num_learners": num_learners, "num_env_runners": num_env_runners}
    refuse_unknown(unknown, ("device", *counts, "backend", "reduction", "timeout"), "restore()")
    for name, number in counts.items():
        if number is not None and not (isinstance(number, int) and number >= 0):
            raise OptionError(f"{name}={number!r} cannot be used. Give a whole number, or None.")
    with as_checkpoint(path).as_directory() as folder:
        algorithm_class, config = read(Path(folder))
        if timeout is None and opted_in(config):
            timeout = Settings.of(config).options.timeout
        configure(config, device, backend, reduction, timeout)
        forget_hardware(config, parse_device(device))
        config.update_from_dict({name: n for name, n in counts.items() if n is not None})
        algorithm = algorithm_class(config=config)
        try:
            algorithm.restore_from_path(Path(folder))
        except BaseException:
            algorithm.stop()
            raise
    return algorithm
