"""What max_restarts adds to an iteration in which nothing fails, on CPUs."""

import functools
import logging

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig

import anyreduce_rllib
from benchmarks.against_rllib import timed
from benchmarks.comparison import interleave, show

ROUNDS = 15


def compare(name: str, config: AlgorithmConfig, learners: int) -> None:
    config = config.copy().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.learners(num_learners=learners).reporting(min_time_s_per_iteration=0)
    algorithms = {
        title: anyreduce_rllib.configure(config.copy(), "cpu", max_restarts=restarts).build_algo()
        for title, restarts in {"without": 0, "max_restarts": 1}.items()
    }
    entries = {title: functools.partial(timed, each) for title, each in algorithms.items()}
    show(f"{name}, num_learners={learners}", interleave(entries, ROUNDS), against="without")
    for algorithm in algorithms.values():
        algorithm.stop()


if __name__ == "__main__":
    torch.set_num_threads(1)
    ray.init("local", num_cpus=8, include_dashboard=False, logging_level=logging.ERROR)
    ppo = PPOConfig().training(train_batch_size_per_learner=512, num_epochs=4)
    # The worst case: an update for each step, of one small minibatch.
    dqn = DQNConfig().training(num_steps_sampled_before_learning_starts=0)
    for learners in (1, 2):
        compare("PPO", ppo, learners)
        compare("DQN", dqn.reporting(min_sample_timesteps_per_iteration=40), learners)
