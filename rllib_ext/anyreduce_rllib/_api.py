"""The public functions."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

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
from anyreduce_rllib._restore import (
    apply_overrides,
    as_checkpoint,
    forget_hardware,
    override_state,
    read,
)
from anyreduce_rllib._settings import Settings, opted_in, parse_count, store

Config = TypeVar("Config", bound=AlgorithmConfig)


def configure(
    config: Config,
    device: DeviceLike | None = None,
    backend: str = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = DEFAULT_TIMEOUT,
    *,
    max_restarts: int = 0,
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
        max_restarts: How often train() may replace learners that have died or frozen.
    """
    if not isinstance(config, AlgorithmConfig):
        raise OptionError(
            f"configure() takes an AlgorithmConfig, such as PPOConfig(), not {config!r:.80}."
        )
    given = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    store(config, {**given, "max_restarts": max_restarts, **unknown})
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
    device: DeviceLike | None = "auto",
    num_learners: int | None = None,
    *,
    num_env_runners: int | None = None,
    backend: str | None = "auto",
    reduction: str | None = "auto",
    timeout: TimeoutLike = None,
    max_restarts: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    **unknown: object,
) -> Algorithm:
    """Resume a checkpoint on this machine, whatever it was made on. Stock RLlib's will do.

    For any option, None keeps the checkpoint's.

    Args:
        path: The checkpoint. It is unpickled, so it must come from someone you trust.
        device: As for `configure()`. The checkpoint's own GPU settings are set aside.
        num_learners: As in RLlib.
        num_env_runners: As in RLlib.
        backend: As for `configure()`.
        reduction: As for `configure()`.
        timeout: As for `configure()`.
        max_restarts: As for `configure()`.
        overrides: Changes to the checkpoint's config, such as `{"lr": 1e-4}`.
    """
    counts = {"num_learners": num_learners, "num_env_runners": num_env_runners}
    options = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    options["max_restarts"] = max_restarts
    refuse_unknown(unknown, (*options, *counts, "overrides"), "restore()")
    sizes = {name: parse_count(name, n) for name, n in counts.items() if n is not None}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    with as_checkpoint(path).as_directory() as folder:
        algorithm_class, config = read(Path(folder))
        kept = Settings.of(config).as_options() if opted_in(config) else {}
        if device is not None:
            forget_hardware(config, parse_device(device))
        apply_overrides(config, overrides)
        configure(config.update_from_dict(sizes), **kept | given)
        algorithm = algorithm_class(config=config)
        try:
            algorithm.restore_from_path(Path(folder))
            if overrides:
                override_state(algorithm, overrides)
        except BaseException:
            algorithm.stop()
            raise
    return algorithm
