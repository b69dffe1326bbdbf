"""Ways into the config, the Algorithm, its env runners and its LearnerGroup."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner import learner_group
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env import multi_agent_env_runner, single_agent_env_runner
from ray.rllib.utils.checkpoints import Checkpointable
from ray.tune import PlacementGroupFactory

from anyreduce._versions import replace_attribute
from anyreduce_rllib._settings import opted_in, renew_marker

Build = Callable[[AlgorithmConfig], None]
CONSTRUCTOR_FILE = Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME


def wrap_learner_class(wrap: Callable[[type], type]) -> None:
    """When it is read, so that the user's class can be set before or after configure()."""
    stock = inspect.getattr_static(AlgorithmConfig, "learner_class").fget

    def learner_class(config: AlgorithmConfig) -> Any:
        return wrap(stock(config)) if opted_in(config) else stock(config)

    replace_attribute(AlgorithmConfig, "learner_class", property(learner_class, doc=stock.__doc__))


def before_validation(settle: Callable[[AlgorithmConfig], None]) -> None:
    stock = AlgorithmConfig.validate

    @functools.wraps(stock)
    def validate(config: AlgorithmConfig) -> None:
        if opted_in(config) and not config._is_frozen:
            settle(config)
        stock(config)

    replace_attribute(AlgorithmConfig, "validate", validate)


def amend_resource_request(
    amend: Callable[[AlgorithmConfig, PlacementGroupFactory], PlacementGroupFactory],
) -> None:
    stock = inspect.getattr_static(Algorithm, "default_resource_request").__func__

    @functools.wraps(stock)
    def request(cls: type[Algorithm], config: Any) -> Any:
        renew_marker(config)  # Tune asks this of every trial that it is about to start.
        resources = stock(cls, config)
        config = cls.get_default_config().update_from_dict(config)
        if not opted_in(config):
            return resources
        config.validate()
        return amend(config, resources)

    replace_attribute(Algorithm, "default_resource_request", classmethod(request))


def before_algorithm_setup(check: Callable[[AlgorithmConfig], None]) -> None:
    stock = Algorithm.setup

    @functools.wraps(stock)
    def setup(algorithm: Algorithm, config: AlgorithmConfig) -> None:
        if algorithm.config is not None and opted_in(algorithm.config):
            check(algorithm.config)
        stock(algorithm, config)

    replace_attribute(Algorithm, "setup", setup)


def clean_up_failed_builds() -> None:
    """Stock's actors live, and hold their GPUs, for as long as the traceback does."""
    stock = Algorithm.__init__

    @functools.wraps(stock)
    def init(algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
        try:
            stock(algorithm, *args, **kwargs)
        except BaseException:
            if opted_in(vars(algorithm).get("config")):
                Algorithm.cleanup(algorithm)
            raise

    replace_attribute(Algorithm, "__init__", init)


def after_cleanup(*steps: Callable[[Algorithm], None]) -> None:
    stock = Algorithm.cleanup

    @functools.wraps(stock)
    def cleanup(algorithm: Algorithm) -> None:
        stock(algorithm)
        for step in steps if opted_in(algorithm.config) else ():
            step(algorithm)

    replace_attribute(Algorithm, "cleanup", cleanup)


def before_callbacks(**handlers: Callable[..., None]) -> None:
    """By event. Patching a method would not do: a Tune trial's class has copies of stock's."""
    module = sys.modules[Algorithm.__module__]
    stock = module.make_callback

    @functools.wraps(stock)
    def make_callback(event: str, *args: Any, **kwargs: Any) -> Any:
        if event in handlers and opted_in(kwargs["kwargs"]["algorithm"].config):
            handlers[event](**kwargs["kwargs"])
        return stock(event, *args, **kwargs)

    replace_attribute(module, "make_callback", make_callback)


def read_constructor(checkpoint: Path) -> tuple[type[Algorithm], AlgorithmConfig] | None:
    """None for the checkpoint of anything but an Algorithm."""
    stored = pickle.loads((checkpoint / CONSTRUCTOR_FILE).read_bytes())
    if not issubclass(stored["class"], Algorithm):
        return None
    (state,), _ = stored["ctor_args_and_kwargs"]
    config = AlgorithmConfig.from_state(state) if isinstance(state, dict) else state
    return stored["class"], config.copy(copy_frozen=False)


def place_env_runners(place: Callable[[AlgorithmConfig, float], torch.device]) -> None:
    """`place` is given the GPUs that Ray has reserved, which for the local runner is 0."""
    stock = vars(single_agent_env_runner)["get_device"]

    def get_device(config: AlgorithmConfig, num_gpus_requested: float = 1) -> Any:
        return (place if opted_in(config) else stock)(config, num_gpus_requested)

    for module in (single_agent_env_runner, multi_agent_env_runner):
        replace_attribute(module, "get_device", get_device)


def move_added_modules(algorithm: Any) -> None:
    """Stock builds them on the CPU, also in an env runner whose batches are on a GPU."""
    groups = [algorithm.env_runner_group, algorithm.eval_env_runner_group]
    configs = [algorithm.config, algorithm.evaluation_config]
    if not any(config.num_gpus_per_env_runner for config in configs):
        return
    stock = algorithm.add_module

    @functools.wraps(stock)
    def add_module(*args: Any, **kwargs: Any) -> Any:
        spec = stock(*args, **kwargs)
        for group in groups:
            if group is not None:
                group.foreach_env_runner(_move_modules)
        return spec

    algorithm.add_module = add_module


def _move_modules(runner: Any) -> None:
    for module in runner.module.values() if runner.module is not None else ():
        if isinstance(module, torch.nn.Module):
            module.to(runner._device)


def has_evaluation_runners(config: AlgorithmConfig) -> bool:
    return bool(Algorithm._should_create_evaluation_env_runners(config))


def around_learner_group_init(
    around: Callable[[LearnerGroup, AlgorithmConfig, Build], None],
) -> None:
    stock = LearnerGroup.__init__

    @functools.wraps(stock)
    def init(learners: LearnerGroup, *, config: AlgorithmConfig, **kwargs: Any) -> None:
        if not opted_in(config):
            return stock(learners, config=config, **kwargs)
        try:
            around(learners, config, lambda settled: stock(learners, config=settled, **kwargs))
        except BaseException:
            # Left to __del__, a half-built group starts a new cluster and hangs the exit.
            if executor := vars(learners).get("_backend_executor"):
                executor.shutdown(graceful_termination=False)
            learners._is_shut_down = True
            raise

    replace_attribute(LearnerGroup, "__init__", init)


def replace_train_backend(ours: type, make_config: Callable[[], object]) -> None:
    """Stock's opens a process group for any remote learner, over NCCL if it has a GPU."""
    stock = learner_group._get_backend_config

    def get_backend_config(learner_class: Any) -> object:
        return make_config() if issubclass(learner_class, ours) else stock(learner_class)

    replace_attribute(learner_group, "_get_backend_config", get_backend_config)
