"""Which device each learner and env runner gets. Ray assigns GPUs; this checks its choice."""

import dataclasses
import math
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from anyreduce import PlacementError
from anyreduce._adapter import (
    Machine,
    RankFacts,
    announce,
    best_kind,
    locate,
    resolve,
    this_machine,
)
from anyreduce_rllib._compat import COPIES_THE_LOCAL_LEARNER
from anyreduce_rllib._resources import cluster_gpus, cluster_is_this_process, in_ray_worker
from anyreduce_rllib._settings import Settings


def gpus_per_learner(config: AlgorithmConfig) -> float:
    """Return the `num_gpus_per_learner` that goes with our `device` option."""
    device, own = Settings.of(config).device, float(config.num_gpus_per_learner or 0)
    learners = max(config.num_learners or 0, 1)
    if device is None:
        return config.num_gpus_per_learner or _from_the_old_stack(config, learners)
    if kind := _other_gpu(device, this_machine()):
        # Ray hides an XPU from an actor that reserved none. RLlib takes a local one for CUDA's.
        reserve = kind == "xpu" and config.num_learners == 1 and ray.is_initialized()
        return min(cluster_gpus(), own or 1) if reserve else 0
    if device == "auto":
        present = this_machine().gpu_count
        if config.num_learners and ray.is_initialized():
            # Where torch sees a GPU and Ray does not, ask for it: the CPU would be a silent fall.
            present = int(cluster_gpus()) or present
        return min(own or 1, _share(learners, present))
    if device.startswith("cuda:"):
        return min(own or 1, _share(learners, gpus=1))
    return 0 if device == "cpu" else own or 1


def _other_gpu(device: str, machine: Machine) -> str | None:
    """Return "mps" or "xpu", if `device` resolves to one of those."""
    if device.startswith(("mps", "xpu")):
        return device.partition(":")[0]
    best = best_kind(machine) if device in ("auto", "gpu") else None
    return None if best == "cuda" else best


def require_devices(config: AlgorithmConfig) -> None:
    """Raise now, in the driver, any placement error that a learner would be sure to raise."""
    if not config.num_learners:
        on_gpu = place_learner(config, this_machine()).device != "cpu"
        if on_gpu and config.is_offline and COPIES_THE_LOCAL_LEARNER:
            raise PlacementError(
                f"Ray {ray.__version__} cannot feed offline data to a local learner on a GPU.\n"
                "Use num_learners=1, or a newer Ray."
            )
        return
    device, asked = _request(config)
    if (
        config.num_learners > 1
        and device != "auto"
        and (kind := _other_gpu(device, this_machine()))
    ):
        raise PlacementError(
            f"{asked} was asked for, but {kind} serves one learner, and num_learners="
            f'{config.num_learners}.\nUse num_learners=0, or device="cpu".'
        )
    # On any other cluster, the driver's machine says nothing about the learners'.
    if cluster_is_this_process():
        resolve(device, this_machine(), asked=asked)
    if device.startswith("cuda:") and device != "cuda:0":
        raise PlacementError(
            f"{asked} was asked for, but Ray chooses the GPUs of remote learners.\n"
            'Use num_learners=0, or device="cuda" with only that GPU in CUDA_VISIBLE_DEVICES.'
        )


def place_learner(config: AlgorithmConfig, machine: Machine) -> RankFacts:
    """Choose a learner's device. This runs in the learner's own process."""
    device, asked = _request(config)
    concrete = device
    if kind := _other_gpu(device, machine):
        if config.num_learners > 1:
            facts = locate(torch.device("cpu"), machine, device)
            return dataclasses.replace(facts, note=f"{kind} serves one learner only")
    elif config.num_learners and config.num_gpus_per_learner:
        concrete = f"cuda:{_assigned_gpu(machine)}"
    elif config.num_learners and device == "auto" and machine.gpu_count:
        concrete = "cpu"  # Ray has no GPU to reserve, so any that shows is not ours to take.
    elif device in ("auto", "gpu", "cuda") and machine.gpu_count:
        concrete = f"cuda:{config.local_gpu_idx or _assigned_gpu(machine)}"
        asked = f"local_gpu_idx={config.local_gpu_idx}" if config.local_gpu_idx else asked
    facts = locate(_resolve(concrete, machine, asked), machine, device)
    if facts.device == "cpu" and device == "auto" and _lacks_reservation(machine):
        return dataclasses.replace(facts, note="Ray reserved no GPU for this task or actor")
    return facts


def place_env_runner(config: AlgorithmConfig, reserved_gpus: float) -> torch.device:
    """Choose a runner's device. The local one takes a GPU only if there are no remote ones."""
    gpus = config.num_gpus_per_env_runner
    if not gpus or (config.num_env_runners and not reserved_gpus):
        return torch.device("cpu")
    machine = this_machine()
    index = _assigned_gpu(machine)
    if not reserved_gpus:
        index = config.local_gpu_idx or index
    device = _other_gpu("gpu", machine) or f"cuda:{index}"
    return _resolve(device, machine, f"num_gpus_per_env_runner={gpus:g}")


def require_placed_as_asked(config: AlgorithmConfig, learners: Any) -> None:
    if not config.num_learners or Settings.of(config).device != "cuda:0":
        return
    meant = this_machine().id_in_masks(0)
    # Number the GPUs as Ray does: the driver, which starts no CUDA, cannot go by UUID.
    results = learners.foreach_learner(lambda each: this_machine().id_in_masks(each.device.index))
    for rank, result in enumerate(results):
        if (found := result.get()) != meant:
            raise PlacementError(
                f'device="cuda:0" is physical GPU {meant}, but Ray put learner {rank} on physical '
                f'GPU {found}.\nFree that GPU, or use device="cuda" to take any.'
            )


def _from_the_old_stack(config: AlgorithmConfig, learners: int) -> float:
    gpus = min(float(config.num_gpus or 0), 1)
    if gpus and config.num_gpus == type(config)().num_gpus:
        # IMPALA's default, which nobody need have asked for: take what is there.
        gpus = _share(learners, this_machine().gpu_count)
    if gpus:
        announce(
            f"anyreduce: RLlib's new API stack ignores resources(num_gpus={config.num_gpus}). "
            "Taking it to mean that the learners belong on a GPU."
        )
    return gpus or 0


def _request(config: AlgorithmConfig) -> tuple[str, str]:
    """Return the device, and the words in which it was asked for."""
    if (device := Settings.of(config).device) is not None:
        return device, f'device="{device}"'
    gpus = config.num_gpus_per_learner
    return "cuda" if gpus else "cpu", f"num_gpus_per_learner={gpus:g}"


def _resolve(device: str, machine: Machine, asked: str) -> torch.device:
    try:
        return resolve(device, machine, asked=asked)
    except PlacementError as error:
        if _lacks_reservation(machine):
            raise PlacementError(
                f"{error}\nThis is a Ray task or actor that reserved no GPU. Give it num_gpus=1."
            ) from None
        raise


def _lacks_reservation(machine: Machine) -> bool:
    return machine.cuda_build and in_ray_worker() and not ray.get_gpu_ids()


def _assigned_gpu(machine: Machine) -> int:
    """Return the index of the GPU that Ray reserved. It is 0 unless Ray sets no mask."""
    reserved = [str(id_).strip() for id_ in ray.get_gpu_ids()] if in_ray_worker() else []
    indices = range(machine.gpu_count)
    return next((index for index in indices if machine.id_in_masks(index) in reserved), 0)


def _share(learners: int, gpus: int) -> float:
    """Return each learner's fraction of a GPU, rounded down so that they all fit in Ray."""
    return math.floor(1000 / math.ceil(learners / gpus)) / 1000 if gpus else 0
