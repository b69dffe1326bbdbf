"""Whole RLlib iterations on CPUs: stock, anyreduce and, for two jobs, Stable-Baselines3."""

import argparse
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ray
import torch
import tree

import anyreduce_rllib
from benchmarks.comparison import interleave, require, show
from benchmarks.rllib_jobs import JOBS, LIKE_STABLE_BASELINES


def weights(algorithm: Any) -> list[Any]:
    """Return each learner's."""

    def flatten(learner: Any) -> Any:
        return np.concatenate([each.ravel() for each in tree.flatten(learner.module.get_state())])

    return [result.get() for result in algorithm.learner_group.foreach_learner(flatten)]


def seconds_of(train: Callable[[], object]) -> float:
    started = time.perf_counter()
    train()
    return time.perf_counter() - started


def timed(algorithm: Any) -> float:
    before, seconds = weights(algorithm)[0], seconds_of(algorithm.train)
    first, *others = weights(algorithm)
    require(np.isfinite(first).all() and (first != before).any(), "the weights have not moved")
    require(all((first == each).all() for each in others), "the learners' weights differ")
    return seconds


def seed(_: object) -> None:
    torch.manual_seed(0)
    np.random.seed(0)


def first_weights(algorithm: Any) -> Any:
    algorithm.learner_group.foreach_learner(seed)
    algorithm.env_runner_group.foreach_env_runner(seed)
    if algorithm.local_replay_buffer is not None:
        algorithm.local_replay_buffer.rng = np.random.default_rng(0)
    algorithm.train()
    return weights(algorithm)[0]


def stable_baselines(config: Any) -> Callable[[], object]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    steps, envs = config.total_train_batch_size, config.num_envs_per_env_runner
    sizes = {"n_steps": steps // envs, "batch_size": config.minibatch_size}
    environments = make_vec_env(config.env, envs)
    model = PPO("MlpPolicy", environments, n_epochs=config.num_epochs, device="cpu", **sizes)
    return partial(model.learn, steps, reset_num_timesteps=False)


def compare(job: str, rounds: int) -> None:
    def build(**options: Any) -> Any:
        return anyreduce_rllib.configure(JOBS[job](), device="cpu", **options).build_algo()

    stock, ours = JOBS[job]().build_algo(), build()
    # Stock sends a remote learner its episodes in another order, and so draws other minibatches.
    twin = build(fast_paths=False) if stock.config.num_learners else stock
    difference = np.abs(first_weights(ours) - first_weights(twin)).max()
    require(difference < 1e-4, f"the weights are off by {difference}")
    if twin is not stock:
        twin.stop()
    trainers = {"stock": partial(timed, stock), "anyreduce": partial(timed, ours)}
    if job in LIKE_STABLE_BASELINES:
        trainers["Stable-Baselines3"] = partial(seconds_of, stable_baselines(stock.config))
    times = interleave(trainers, rounds)
    for against in [name for name in trainers if name != "anyreduce"]:
        show(job, times, against)
    stock.stop()
    ours.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # The algorithms hold their actors at once, though only one runs at a time.
    ray.init("local", num_cpus=16, include_dashboard=False, logging_level=logging.ERROR)
    for job in arguments.only:
        compare(job, arguments.rounds)
