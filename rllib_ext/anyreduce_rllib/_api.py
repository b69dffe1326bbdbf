"""The public functions."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import ray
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
    suggest,
    this_machine,
    warn_if_untested,
)
from anyreduce_rllib._checkpoints import CONSTRUCTOR_FILE, Location, require_constructor
from anyreduce_rllib._driver.learner_group import AnyReduceLearnerGroup
from anyreduce_rllib._driver.runners import steps_sampled
from anyreduce_rllib._learner.mixin import sync_of
from anyreduce_rllib._resources import cluster_gpus
from anyreduce_rllib._settings import Settings, opted_in, parse_count, store
from anyreduce_rllib._stored_state import own_class

Config = TypeVar("Config", bound=AlgorithmConfig)


def configure(
    config: Config,
    device: DeviceLike | None = None,
    backend: str = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = DEFAULT_TIMEOUT,
    *,
    max_restarts: int = 0,
    fast_paths: bool = True,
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
        fast_paths: False to sample and compute losses with RLlib's own code, which is slower.
    """
    if not isinstance(config, AlgorithmConfig):
        raise OptionError(
            f"configure() takes an AlgorithmConfig, such as PPOConfig(), not {config!r:.80}."
        )
    given = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    store(config, {**given, "max_restarts": max_restarts, "fast_paths": fast_paths, **unknown})
    warn_if_untested(RAY)
    return config


def plan_of(algo: Algorithm | LearnerGroup) -> Plan:
    """Return the Plan of `algo`'s learners: where they run, over which backend, and why."""
    learners = getattr(algo, "learner_group", algo)
    if not isinstance(learners, AnyReduceLearnerGroup):
        raise AnyReduceError(
            f"This {type(algo).__name__} has no plan. Pass its config to "
            "anyreduce_rllib.configure(), and then pass what build_algo() returns to plan_of()."
        )
    return learners.plan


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
    fast_paths: bool | None = None,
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
        fast_paths: As for `configure()`.
        overrides: Changes to the checkpoint's config, such as `{"lr": 1e-4}`.
    """
    counts = {"num_learners": num_learners, "num_env_runners": num_env_runners}
    options = {"device": device, "backend": backend, "reduction": reduction, "timeout": timeout}
    options |= {"max_restarts": max_restarts, "fast_paths": fast_paths}
    refuse_unknown(unknown, (*options, *counts, "overrides"), "restore()")
    sizes = {name: parse_count(name, n) for name, n in counts.items() if n is not None}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    with _as_checkpoint(path).as_directory() as folder:
        algorithm_class, config = _read(Path(folder))
        kept = Settings.of(config).as_options() if opted_in(config) else {}
        if device is not None:
            _forget_hardware(config, parse_device(device))
        _apply_overrides(config, overrides)
        configure(config.update_from_dict(sizes), **kept | given)
        algorithm = algorithm_class(config=config)
        try:
            algorithm.restore_from_path(Path(folder))
            if overrides:
                _override_state(algorithm, overrides)
        except BaseException:
            algorithm.stop()
            raise
    return algorithm


def _as_checkpoint(source: object) -> Checkpoint:
    source = getattr(source, "checkpoint", source)  # What save() and Tune return.
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str) and "://" in source:
        return Checkpoint(source)
    if isinstance(source, str | os.PathLike):
        return Checkpoint.from_directory(Path(source).expanduser().absolute())
    raise OptionError(f"restore() takes a checkpoint or its path, not {source!r:.80}.")


def _read(folder: Path) -> tuple[type[Algorithm], AlgorithmConfig]:
    """Return a checkpoint's class and config."""
    require_constructor(Location.of(folder))
    file = folder / CONSTRUCTOR_FILE
    stored = file.is_file() and pickle.loads(file.read_bytes())
    if not (stored and issubclass(stored["class"], Algorithm)):
        problem = "does not exist"
        if folder.exists():
            problem = "is not the checkpoint of an Algorithm on RLlib's new API stack"
        raise OptionError(
            f"{folder} {problem}.\nGive the folder that algo.save_to_path() returned, or one of "
            "Tune's checkpoint_000000 folders."
        )
    (state,), _ = stored["ctor_args_and_kwargs"]
    config = AlgorithmConfig.from_state(state) if isinstance(state, dict) else state
    return own_class(stored["class"]), config.copy(copy_frozen=False)


def _forget_hardware(config: AlgorithmConfig, device: str) -> None:
    """Leave the choice of GPUs to our `device` option."""
    config.resources(num_gpus=0)
    config.learners(num_gpus_per_learner=0, local_gpu_idx=0)
    has_gpus = this_machine().gpu_count or (ray.is_initialized() and cluster_gpus())
    if device != "cpu" and has_gpus:
        return
    config.env_runners(num_gpus_per_env_runner=0)
    if isinstance(overrides := config.evaluation_config, AlgorithmConfig):
        config.evaluation_config = overrides.copy(copy_frozen=False)
        config.evaluation_config.env_runners(num_gpus_per_env_runner=0)
    elif overrides:
        config.evaluation_config = {**overrides, "num_gpus_per_env_runner": 0}


def _apply_overrides(config: AlgorithmConfig, overrides: object) -> None:
    if overrides is None:
        return
    if not isinstance(overrides, Mapping):
        raise OptionError(f'overrides={overrides!r:.80} must be a dict, such as {{"lr": 1e-4}}.')
    known = config.to_dict()
    for name in overrides:
        # RLlib would take any name, and ignore it.
        if name not in known and not hasattr(config, str(name)):
            hint = suggest(str(name), known) or " Use a key of its to_dict()."
            raise OptionError(
                f"In overrides, {name!r} is no setting of {type(config).__name__}.{hint}"
            )
    config.update_from_dict(dict(overrides))


def _override_state(algorithm: Any, overrides: Mapping[str, Any]) -> None:
    """Apply the overrides that the learners' restored state would otherwise undo."""
    sampled = int(steps_sampled(algorithm))
    to_train = {name: overrides[name] for name in overrides.keys() & {"policies_to_train"}}

    def apply(learner: Any) -> None:
        with sync_of(learner).between_updates():
            sync_of(learner).schedules.apply_config(sampled)
            learner.config.multi_agent(**to_train)

    algorithm.learner_group.foreach_learner(apply)
