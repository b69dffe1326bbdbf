"""Opts a config in, checks and reserves its hardware, and gives that back at an Algorithm's end."""

import math
import threading
import time
import weakref
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory
from ray.util.placement_group import PlacementGroup

from anyreduce import OptionError
from anyreduce._adapter import Stock, this_machine
from anyreduce_rllib._compat import HAS_STATE_SERVER, KEEPS_ITS_ITERATOR
from anyreduce_rllib._learner.mixin import with_anyreduce
from anyreduce_rllib._placement import (
    gpus_per_learner,
    place_env_runner,
    place_learner,
    require_devices,
)
from anyreduce_rllib._resources import (
    actors_per_gpu,
    in_ray_worker,
    require_room,
    require_room_for_a_trial,
    samplers,
)
from anyreduce_rllib._settings import Settings, opted_in, renew_marker, served

_RESERVATION_TIMEOUT = 5.0
_PREFETCH_LAG = 2.0


def learner_class(stock: Stock, config: AlgorithmConfig) -> Any:
    """Wrap the Learner class on each read, so it can be set before or after configure()."""
    return with_anyreduce(stock(config)) if opted_in(config) else stock(config)


def build_learner(stock: Stock, config: AlgorithmConfig, **kwargs: Any) -> Any:
    return stock(served(config), **kwargs)


def validate(stock: Stock, config: AlgorithmConfig) -> None:
    if not config._is_frozen and opted_in(served(config, in_place=True)):
        apply_device_option(config)
    stock(config)


def request(stock: Stock, cls: type[Algorithm], config: Any) -> Any:
    renew_marker(config)  # Tune asks this of every trial that it is about to start.
    resources = stock(cls, config)
    stated = cls.get_default_config().update_from_dict(config)
    if not opted_in(full := served(stated)):
        return resources
    if full is not stated and isinstance(config, dict):  # The trial's actor may not be served.
        config["learner_config_dict"] = full.learner_config_dict
    full.validate()
    main, *others = resources.bundles  # A local env runner is in the trial's own process.
    local = [each.num_gpus_per_env_runner for each in samplers(full) if not each.num_env_runners]
    if gpus := max([main.get("GPU", 0), *local]):
        main = {**main, "GPU": gpus}
    resources = PlacementGroupFactory([main, *others], strategy=resources.strategy)
    require_room(full)
    require_room_for_a_trial(resources.required_resources.get("GPU", 0))
    return resources


def apply_device_option(config: AlgorithmConfig) -> None:
    """Put our `device` into RLlib's own option, by which Ray and Tune reserve GPUs."""
    if not config.enable_rl_module_and_learner:
        raise OptionError(
            "anyreduce works through the Learners of RLlib's new API stack, and this config is on "
            "the old one.\nRemove the call to config.api_stack(), or the one to configure()."
        )
    if config.framework_str != "torch":
        raise OptionError(f'anyreduce needs framework("torch"), not {config.framework_str!r}.')
    if config.is_offline and config.num_learners and Settings.of(config).max_restarts:
        raise OptionError(
            "max_restarts cannot serve offline data, whose stream ends with a learner.\n"
            "Remove the option, and resume from a checkpoint with anyreduce_rllib.restore()."
        )
    config.learners(num_gpus_per_learner=gpus_per_learner(config))


def require_hardware(config: AlgorithmConfig) -> None:
    has_actors = config.num_learners or any(each.num_env_runners for each in samplers(config))
    if has_actors and not ray.is_initialized():
        ray.init()  # As the first actor would, a moment later.
    require_devices(config)
    require_room(config)


def init(stock: Stock, algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
    """End a failed Algorithm's actors, which in stock hold their GPUs as long as the traceback."""
    try:
        stock(algorithm, *args, **kwargs)
    except BaseException:
        if opted_in(vars(algorithm).get("config")):  # It may have failed before that was set.
            Algorithm.cleanup(algorithm)
        raise


def setup(stock: Stock, algorithm: Any, config: AlgorithmConfig) -> None:
    if opted_in(algorithm.config):  # Before the env runners start, so that an error comes at once.
        require_hardware(algorithm.config)
        _reserve_own_gpu(algorithm)
    stock(algorithm, config)


def cleanup(stock: Stock, algorithm: Algorithm) -> None:
    stock(algorithm)
    if not opted_in(algorithm.config):
        return
    built = vars(algorithm)  # A build that failed has made only some of these.
    if (data := built.get("offline_data")) is not None:
        _close_iterators(data, built.get("learner_group"))
    server = HAS_STATE_SERVER and built.get("_env_runner_state_server")
    if server and ray.is_initialized():
        ray.kill(server)  # Stock forgets this actor.
    if release := built.pop("_anyreduce_release_gpu", None):
        release()


def _close_iterators(offline_data: Any, learners: Any) -> None:
    """They keep Ray Data's actors alive."""
    offline_data.batch_iterators = None
    local = None if learners is None else learners._learner
    if KEEPS_ITS_ITERATOR and local and local.iterator:
        local.iterator._epoch_iterator.close()
        # One that is still prefetching when Ray shuts down ends the whole process.
        deadline = time.monotonic() + _PREFETCH_LAG
        for thread in threading.enumerate():
            if thread.name == "iter_threaded":
                thread.join(max(deadline - time.monotonic(), 0))


def _reserve_own_gpu(algorithm: Any) -> None:
    """Reserve the GPU that the driver uses, if actors need GPUs and fit on the others."""
    config = algorithm.config
    if not (needed := _gpus_of_actors(config)) or in_ray_worker():  # A task has reserved its own.
        return
    device, amount = _own_gpu(config)
    if device.type != "cuda" or ray.available_resources().get("GPU", 0) < needed + 1:
        return
    # Ray hands out a node's lowest free GPU, and cannot be asked for another.
    lower = [_reserve(1) for _ in range(device.index)]
    own = _reserve(min(amount, 1))
    algorithm._anyreduce_release_gpu = weakref.finalize(algorithm, _release, own)
    for reservation in lower:
        _release(reservation)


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
    if not reservation.wait(_RESERVATION_TIMEOUT):  # The free GPUs are on other nodes.
        _release(reservation)
    return reservation


def _release(reservation: PlacementGroup) -> None:
    if ray.is_initialized() and ray.util.placement_group_table(reservation):
        ray.util.remove_placement_group(reservation)
