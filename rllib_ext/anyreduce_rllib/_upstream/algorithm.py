"""Patches that add hooks to the config, the Algorithm, its env runners and its LearnerGroup."""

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
from ray.tune import PlacementGroupFactory

from anyreduce._adapter import Stock, patch
from anyreduce_rllib._saving import CONSTRUCTOR_FILE
from anyreduce_rllib._settings import opted_in, renew_marker, served
from anyreduce_rllib._upstream.checkpoints import without_actor_wrappers

Build = Callable[[AlgorithmConfig], None]


def wrap_learner_class(wrap: Callable[[type], type]) -> None:
    """Wrap the Learner class on each read, so it can be set before or after configure()."""

    @patch(AlgorithmConfig, "learner_class")
    def learner_class(stock: Stock, config: AlgorithmConfig) -> Any:
        return wrap(stock(config)) if opted_in(config) else stock(config)

    @patch(AlgorithmConfig, "build_learner")
    def build_learner(stock: Stock, config: AlgorithmConfig, **kwargs: Any) -> Any:
        return stock(served(config), **kwargs)


def before_validation(apply: Callable[[AlgorithmConfig], None]) -> None:
    @patch(AlgorithmConfig, "validate")
    def validate(stock: Stock, config: AlgorithmConfig) -> None:
        if not config._is_frozen and opted_in(served(config, in_place=True)):
            apply(config)
        stock(config)


def amend_resource_request(
    amend: Callable[[AlgorithmConfig, PlacementGroupFactory], PlacementGroupFactory],
) -> None:
    @patch(Algorithm, "default_resource_request")
    def request(stock: Stock, cls: type[Algorithm], config: Any) -> Any:
        renew_marker(config)  # Tune asks this of every trial that it is about to start.
        resources = stock(cls, config)
        stated = cls.get_default_config().update_from_dict(config)
        if not opted_in(full := served(stated)):
            return resources
        if full is not stated and isinstance(config, dict):  # The trial's actor may not be served.
            config["learner_config_dict"] = full.learner_config_dict
        full.validate()
        return amend(full, resources)


def before_algorithm_setup(prepare: Callable[[Algorithm], None]) -> None:
    @patch(Algorithm, "setup")
    def setup(stock: Stock, algorithm: Algorithm, config: AlgorithmConfig) -> None:
        if algorithm.config is not None and opted_in(algorithm.config):
            prepare(algorithm)
        stock(algorithm, config)


def clean_up_failed_builds() -> None:
    """End a failed Algorithm's actors, which in stock hold their GPUs as long as the traceback."""

    @patch(Algorithm, "__init__")
    def init(stock: Stock, algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
        try:
            stock(algorithm, *args, **kwargs)
        except BaseException:
            if opted_in(vars(algorithm).get("config")):
                Algorithm.cleanup(algorithm)
            raise


def after_cleanup(*steps: Callable[[Algorithm], None]) -> None:
    @patch(Algorithm, "cleanup")
    def cleanup(stock: Stock, algorithm: Algorithm) -> None:
        stock(algorithm)
        for step in steps if opted_in(algorithm.config) else ():
            step(algorithm)


def before_callbacks(**handlers: Callable[..., None]) -> None:
    """Add a handler for each event. A Tune trial's class would not see a patched method."""

    @patch(sys.modules[Algorithm.__module__], "make_callback")
    def make_callback(stock: Stock, event: str, *args: Any, **kwargs: Any) -> Any:
        if event in handlers and opted_in(kwargs["kwargs"]["algorithm"].config):
            handlers[event](**kwargs["kwargs"])
        return stock(event, *args, **kwargs)


def read_constructor(checkpoint: Path) -> tuple[type[Algorithm], AlgorithmConfig] | None:
    """Return a checkpoint's class and config, or None if it is not an Algorithm's."""
    stored = pickle.loads((checkpoint / CONSTRUCTOR_FILE).read_bytes())
    if not issubclass(stored["class"], Algorithm):
        return None
    (state,), _ = stored["ctor_args_and_kwargs"]
    config = AlgorithmConfig.from_state(state) if isinstance(state, dict) else state
    return without_actor_wrappers(stored["class"]), config.copy(copy_frozen=False)


def place_env_runners(place: Callable[[AlgorithmConfig, float], torch.device]) -> None:
    """Have `place` choose. It is given the GPUs that Ray reserved: 0 for the local runner."""

    @patch(single_agent_env_runner, "get_device")
    @patch(multi_agent_env_runner, "get_device")
    def get_device(stock: Stock, config: AlgorithmConfig, num_gpus_requested: float = 1) -> Any:
        return (place if opted_in(config) else stock)(config, num_gpus_requested)


def move_added_modules(algorithm: Any) -> None:
    """Move modules that are added later to their env runner's GPU. Stock leaves them behind."""
    groups = [algorithm.env_runner_group, algorithm.eval_env_runner_group]
    configs = [algorithm.config, algorithm.evaluation_config]
    if not any(config.num_gpus_per_env_runner for config in configs):
        return

    @patch(algorithm, "add_module")
    def add_module(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        spec = stock(*args, **kwargs)
        for group in groups:
            if group is not None:
                group.foreach_env_runner(_move_modules)
        return spec


def _move_modules(runner: Any) -> None:
    for module in runner.module.values() if runner.module is not None else ():
        if isinstance(module, torch.nn.Module):
            module.to(runner._device)


def is_asked_for(algorithm: Algorithm, name: str, components: Any, not_components: Any) -> bool:
    return algorithm._check_component(name, components, not_components)


def send_weights_afresh(algorithm: Any) -> None:
    """Send the learners' weights under a new number. Runners ignore one that they have passed."""
    runners, learners = algorithm.env_runner_group, algorithm.learner_group
    newest = max(runners.foreach_env_runner(lambda runner: runner._weights_seq_no), default=0)

    def advance(learner: Any) -> None:
        learner._weights_seq_no = max(learner._weights_seq_no, newest + 1)

    learners._worker_manager.foreach_actor(advance)
    runners.sync_weights(from_worker_or_learner_group=learners, inference_only=True)


def has_evaluation_runners(config: AlgorithmConfig) -> bool:
    return bool(Algorithm._should_create_evaluation_env_runners(config))


def around_learner_group_init(
    around: Callable[[LearnerGroup, AlgorithmConfig, Build], None],
) -> None:
    @patch(LearnerGroup, "__init__")
    def init(
        stock: Stock, learners: LearnerGroup, *, config: AlgorithmConfig, **kwargs: Any
    ) -> None:
        if not opted_in(config := served(config)):
            stock(learners, config=config, **kwargs)
            return
        try:
            around(learners, config, lambda checked: stock(learners, config=checked, **kwargs))
        except BaseException:
            # Left to __del__, a half-built group starts a new cluster and hangs the exit.
            if executor := vars(learners).get("_backend_executor"):
                executor.shutdown(graceful_termination=False)
            learners._is_shut_down = True
            raise


def replace_train_backend(ours: type, make_config: Callable[[], object]) -> None:
    """Open no process group for `ours`. Stock does for any remote learner, over NCCL on a GPU."""

    @patch(learner_group, "_get_backend_config")
    def get_backend_config(stock: Stock, learner_class: Any) -> object:
        return make_config() if issubclass(learner_class, ours) else stock(learner_class)
