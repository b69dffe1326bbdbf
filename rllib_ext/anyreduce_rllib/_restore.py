"""Opens a checkpoint on other hardware than it was made on, or with another config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.train import Checkpoint

from anyreduce import OptionError
from anyreduce._adapter import suggest, this_machine
from anyreduce_rllib._cluster import cluster_gpus
from anyreduce_rllib._learner import sync_of
from anyreduce_rllib._opening import require_constructor
from anyreduce_rllib._saving import CONSTRUCTOR_FILE, Location
from anyreduce_rllib._upstream.algorithm import read_constructor

_RUNNER_GPUS = "num_gpus_per_env_runner"


def as_checkpoint(source: object) -> Checkpoint:
    source = getattr(source, "checkpoint", source)  # What save() and Tune return.
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str) and "://" in source:
        return Checkpoint(source)
    if isinstance(source, str | os.PathLike):
        return Checkpoint.from_directory(Path(source).expanduser().absolute())
    raise OptionError(f"restore() takes a checkpoint or its path, not {source!r:.80}.")


def read(folder: Path) -> tuple[type[Algorithm], AlgorithmConfig]:
    require_constructor(Location.of(folder))
    if not (folder / CONSTRUCTOR_FILE).is_file() or not (found := read_constructor(folder)):
        problem = "does not exist"
        if folder.exists():
            problem = "is not the checkpoint of an Algorithm on RLlib's new API stack"
        raise OptionError(
            f"{folder} {problem}.\nGive the folder that algo.save_to_path() returned, or one of "
            "Tune's checkpoint_000000 folders."
        )
    return found


def forget_hardware(config: AlgorithmConfig, device: str) -> None:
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
        config.evaluation_config = {**overrides, _RUNNER_GPUS: 0}


def apply_overrides(config: AlgorithmConfig, overrides: object) -> None:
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


def override_state(algorithm: Any, overrides: Mapping[str, Any]) -> None:
    """Apply the overrides that the learners' restored state would otherwise undo."""
    sampled = algorithm.metrics.peek(
        (ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME), default=0
    )
    to_train = {name: overrides[name] for name in overrides.keys() & {"policies_to_train"}}

    def apply(learner: Any) -> None:
        with sync_of(learner).between_updates():
            sync_of(learner).schedules.apply_config(int(sampled))
            learner.config.multi_agent(**to_train)

    algorithm.learner_group.foreach_learner(apply)
