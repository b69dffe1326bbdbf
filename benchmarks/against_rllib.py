"""PPO on CartPole with RLlib's default model, on CPUs: an update, and a whole iteration."""

import copy
import functools
import logging
import time
from typing import Any

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

import anyreduce_rllib
from benchmarks.comparison import interleave, require, show

BATCH, MINIBATCH, EPOCHS, ROUNDS = 1024, 128, 4, 9


def weights(algorithm: Any) -> list[torch.Tensor]:
    def flatten(learner: Any) -> torch.Tensor:
        parameters = learner.module["default_policy"].parameters()
        return torch.nn.utils.parameters_to_vector(parameters).detach()

    return [result.get() for result in algorithm.learner_group.foreach_learner(flatten)]


def timed(algorithm: Any, episodes: list[Any] | None = None) -> float:
    before, episodes = weights(algorithm)[0], copy.deepcopy(episodes)
    started = time.perf_counter()
    if episodes:
        sizes = {"minibatch_size": algorithm.config.minibatch_size, "num_epochs": EPOCHS}
        algorithm.learner_group.update(episodes=episodes, **sizes)
    else:
        algorithm.train()
    seconds = time.perf_counter() - started
    first, *others = weights(algorithm)
    require(first.isfinite().all() and not first.equal(before), "the weights have not moved")
    require(all(map(first.equal, others)), "the learners' weights differ")
    return seconds


def compare(learners: int) -> None:
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.learners(num_learners=learners).training(
        train_batch_size_per_learner=BATCH // (learners or 1),
        minibatch_size=MINIBATCH // (learners or 1),
        num_epochs=EPOCHS,
    )
    configs = {"stock": config.copy(), "anyreduce": anyreduce_rllib.configure(config, device="cpu")}
    algorithms: dict[str, Any] = {name: each.build_algo() for name, each in configs.items()}
    episodes = algorithms["stock"].env_runner.sample(num_timesteps=BATCH)
    for work, given in {"update": episodes, "iteration": None}.items():
        entries = {name: functools.partial(timed, each, given) for name, each in algorithms.items()}
        show(f"{work}, num_learners={learners}", interleave(entries, ROUNDS), against="stock")
    for algorithm in algorithms.values():
        algorithm.stop()


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Both algorithms hold their learners at once, though only one runs at a time.
    ray.init("local", num_cpus=8, include_dashboard=False, logging_level=logging.ERROR)
    compare(learners=0)
    compare(learners=2)
