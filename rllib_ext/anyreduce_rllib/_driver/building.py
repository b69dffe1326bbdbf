"""Reserves in Ray the GPU that the driver uses itself, so that actors are given the others."""

import math
import weakref
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.util.placement_group import PlacementGroup

from anyreduce._adapter import this_machine
from anyreduce_rllib._cluster import actors_per_gpu, samplers
from anyreduce_rllib._devices import place_env_runner, place_learner
from anyreduce_rllib._settings import Settings
from anyreduce_rllib._upstream.cluster import in_ray_worker

_TIMEOUT = 5.0

_releases: "weakref.WeakKeyDictionary[Any, weakref.finalize[Any, Any]]" = (
    weakref.WeakKeyDictionary()
)


def reserve_own_gpu(algorithm: Any) -> None:
    """Reserve it for the Algorithm's life, if its actors need GPUs and fit on the rest."""
    config = algorithm.config
    if not (needed := _gpus_of_actors(config)) or in_ray_worker():  # A task has reserved its own.
        return
    device, amount = _own_gpu(config)
    if device.type != "cuda" or ray.available_resources().get("GPU", 0) < needed + 1:
        return
    # Ray hands out a node's lowest free GPU, and cannot be asked for another.
    lower = [_reserve(1) for _ in range(device.index)]
    _releases[algorithm] = weakref.finalize(algorithm, _release, _reserve(min(amount, 1)))
    for reservation in lower:
        _release(reservation)


def release_gpu(algorithm: Any) -> None:
    if release := _releases.pop(algorithm, None):
        release()


def _own_gpu(config: AlgorithmConfig) -> tuple[torch.device, float]:
    if not config.num_learners and config.num_gpus_per_learner:
        facts = place_learner(config, this_machine())
        return torch.device(facts.device), config.num_gpus_per_learner
    if Settings.of(config).device != "cuda:0":  # Or remote learners are to have that GPU.
        for each in samplers(config):
            if each.num_gpus_per_env_runner and not each.num_env_runners:
                return place_env_runner(each, 0), each.num_gpus_per_env_runner
    return torch.device("cpu"), 0


def _gpus_of_actors(config: AlgorithmConfig) -> float:
    """Count the GPUs on which they are sure to fit. A fraction cannot span two."""
    actors = [(each.num_env_runners, each.num_gpus_per_env_runner) for each in samplers(config)]
    actors.append((config.num_learners, config.num_gpus_per_learner))
    return sum(
        number * each if each >= 1 else math.ceil(number / actors_per_gpu(each))
        for number, each in actors
        if number and each
    )


def _reserve(amount: float) -> PlacementGroup:
    here = f"node:{ray.util.get_node_ip_address()}"
    reservation: PlacementGroup = ray.util.placement_group([{"GPU": amount, here: 0.001}])
    if not reservation.wait(_TIMEOUT):  # The free GPUs are on other nodes.
        _release(reservation)
    return reservation


def _release(reservation: PlacementGroup) -> None:
    if ray.is_initialized() and ray.util.placement_group_table(reservation):
        ray.util.remove_placement_group(reservation)
