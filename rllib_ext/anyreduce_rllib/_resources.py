"""What the Ray cluster has. Refuses a config that it has too little for, where Ray would hang."""

import math
import os

import ray
from ray._private import state, worker
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from anyreduce import PlacementError
from anyreduce._adapter import count, log, polling, this_machine
from anyreduce_rllib._compat import HAS_IS_ONLINE

_ROUNDING = 1e-6
_BOOKKEEPING_LAG = 3.0  # Seconds for which Ray may still count the GPUs of actors that are gone.


def in_ray_worker() -> bool:
    return ray.is_initialized() and worker.global_worker.mode == worker.WORKER_MODE


def cluster_is_this_process() -> bool:
    """Whether ray.init() here started the cluster, which is then this machine and no other."""
    node = worker._global_node
    return node is not None and node.is_head()


def cluster_gpus() -> float:
    return float(ray.cluster_resources().get("GPU", 0))


def require_room(config: AlgorithmConfig) -> None:
    if ray.is_initialized():
        _refuse_or_wait(_gpu_shortage(config) or _cpu_shortage(config))


def require_room_for_a_trial(gpus: float) -> None:
    if ray.is_initialized() and gpus > cluster_gpus() + _ROUNDING:
        _refuse_or_wait(_too_few_gpus(f"A trial with {count(gpus, 'GPU')}"))


def warn_if_gpus_are_taken(config: AlgorithmConfig) -> None:
    """Warn if the learners must wait. No error, since the GPUs may be free in a moment."""
    needed = (config.num_learners or 0) * (config.num_gpus_per_learner or 0)
    if not needed or ray.util.get_current_placement_group():
        return
    for _ in polling(_BOOKKEEPING_LAG, 0.1):
        free = ray.available_resources().get("GPU", 0)
        if needed <= free + _ROUNDING or needed > cluster_gpus():
            return
    log.warning(
        "The learners need %s and will wait, since only %g of the Ray cluster's are free. "
        "If an earlier Algorithm holds them, call its stop().",
        count(needed, "GPU"),
        free,
    )


def _refuse_or_wait(shortage: str | None) -> None:
    if shortage and not _cluster_can_grow():
        raise PlacementError(shortage)
    if shortage:
        log.warning("Waiting for the Ray cluster to grow. %s", shortage)


def _cluster_can_grow() -> bool:
    if cluster_is_this_process():
        return False
    # The cluster launcher and KubeRay leave these marks, also with the older autoscaler.
    launched = os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    if launched or "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return True
    config = state.state.get_cluster_config()
    limits = [group.max_count for group in config.node_group_configs] if config else []
    return -1 in limits or sum(limits) > sum(node["Alive"] for node in ray.nodes())


def is_online(config: AlgorithmConfig) -> bool:
    return not HAS_IS_ONLINE or config.is_online


def samplers(config: AlgorithmConfig) -> list[AlgorithmConfig]:
    """Return the config of each group of env runners: for training, and for evaluation."""
    groups = [config] if is_online(config) else []
    evaluation = config.get_evaluation_config_object()
    if evaluation and Algorithm._should_create_evaluation_env_runners(evaluation):
        groups.append(evaluation)
    return groups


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
