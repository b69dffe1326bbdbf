"""Refuses a config that the Ray cluster has too few resources for, where Ray would hang."""

import math
import time

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory

from anyreduce import PlacementError
from anyreduce._adapter import count, log, this_machine
from anyreduce_rllib._upstream.algorithm import has_evaluation_runners
from anyreduce_rllib._upstream.cluster import cluster_can_grow

_ROUNDING = 1e-6
_BOOKKEEPING_LAG = 3.0  # Seconds for which Ray may still count the GPUs of actors that are gone.


def cluster_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


def require_room(config: AlgorithmConfig) -> None:
    if ray.is_initialized():
        _refuse_or_wait(_gpu_shortage(config) or _cpu_shortage(config))


def amend_trial_resources(
    config: AlgorithmConfig, request: PlacementGroupFactory
) -> PlacementGroupFactory:
    """Add the GPU of a local env runner, which runs in the trial's own process, and check."""
    main, *others = request.bundles
    local = [each.num_gpus_per_env_runner for each in samplers(config) if not each.num_env_runners]
    if gpus := max([main.get("GPU", 0), *local]):
        main = {**main, "GPU": gpus}
    request = PlacementGroupFactory([main, *others], strategy=request.strategy)
    require_room(config)
    needed = request.required_resources.get("GPU", 0)
    if ray.is_initialized() and needed > cluster_gpus() + _ROUNDING:
        _refuse_or_wait(_too_few_gpus(f"A trial with {count(needed, 'GPU')}"))
    return request


def warn_if_gpus_are_taken(config: AlgorithmConfig) -> None:
    """Warn if the learners must wait. No error, since the GPUs may be free in a moment."""
    needed = (config.num_learners or 0) * (config.num_gpus_per_learner or 0)
    if not needed or ray.util.get_current_placement_group():
        return
    deadline = time.monotonic() + _BOOKKEEPING_LAG
    while (free := ray.available_resources().get("GPU", 0)) + _ROUNDING < needed <= cluster_gpus():
        if time.monotonic() > deadline:
            log.warning(
                "The learners need %s and will wait, since only %g of the Ray cluster's are free. "
                "If an earlier Algorithm holds them, call its stop().",
                count(needed, "GPU"),
                free,
            )
            return
        time.sleep(0.1)


def _refuse_or_wait(shortage: str | None) -> None:
    if shortage and not cluster_can_grow():
        raise PlacementError(shortage)
    if shortage:
        log.warning("Waiting for the Ray cluster to grow. %s", shortage)


def samplers(config: AlgorithmConfig) -> list[AlgorithmConfig]:
    """Return the config of each group of env runners: for training, and for evaluation."""
    evaluation = config.get_evaluation_config_object()
    groups = [config] if getattr(config, "is_online", True) else []
    return [*groups, evaluation] if evaluation and has_evaluation_runners(evaluation) else groups


def _for_env_runners(config: AlgorithmConfig, option: str) -> float:
    return sum((each.num_env_runners or 0) * (each[option] or 0) for each in samplers(config))


def _gpu_shortage(config: AlgorithmConfig) -> str | None:
    learners, each = config.num_learners or 0, config.num_gpus_per_learner or 0
    runners = _for_env_runners(config, "num_gpus_per_env_runner")
    if (
        _learners_that_fit(each) >= learners
        and learners * each + runners <= cluster_gpus() + _ROUNDING
    ):
        return None
    needs = [f"num_learners={learners} with {count(each, 'GPU')} each"] if learners * each else []
    needs += [f"{count(runners, 'GPU')} for env runners"] if runners else []
    return _too_few_gpus(" plus ".join(needs))


def _learners_that_fit(each: float) -> float:
    """Count the learners that fit. A fraction cannot span two GPUs, nor a learner two nodes."""
    if not each:
        return math.inf
    by_node = [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
    return sum(gpus // each if each >= 1 else gpus * actors_per_gpu(each) for gpus in by_node)


def actors_per_gpu(fraction: float) -> int:
    return math.floor(1 / fraction + _ROUNDING)


def _too_few_gpus(asked: str) -> str:
    total = cluster_gpus()
    problem = f"{asked} was asked for, but the Ray cluster has {count(total, 'GPU')}.\n"
    if (seen := this_machine().gpu_count) > total:
        return (
            f"{problem}torch sees {count(seen, 'GPU')} here, so Ray has missed some or was told "
            f"otherwise. Call ray.init(num_gpus={seen}) before building."
        )
    if total:
        return f"{problem}Use fewer, or let them share, as with num_gpus_per_learner=0.5."
    return f'{problem}Add a node with a GPU, or use device="cpu".'


def _cpu_shortage(config: AlgorithmConfig) -> str | None:
    each: str | float = config.num_cpus_per_learner
    if each == "auto":
        each = 0 if config.num_gpus_per_learner else 1
    elif config.num_gpus_per_learner and each == 1:
        each = 0  # The default of older Rays, which then reserve none.
    runners = _for_env_runners(config, "num_cpus_per_env_runner")
    needed = (config.num_learners or 0) * float(each or 0) + runners
    total = ray.cluster_resources().get("CPU", 0)
    if needed <= total + _ROUNDING:
        return None
    return (
        f"num_learners={config.num_learners} and the env runners need "
        f"{count(needed, 'CPU')}, but the Ray cluster has {total:g}.\n"
        f"Use fewer, or call ray.init(num_cpus={math.ceil(needed)}) before building."
    )
