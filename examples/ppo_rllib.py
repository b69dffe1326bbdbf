"""PPO in RLlib, on the best device present. Exits non-zero if the agent misses its target.

python ppo_rllib.py
python ppo_rllib.py --env Pendulum-v1 --discount 0.9 --target -300
"""

import argparse
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

import anyreduce
import anyreduce_rllib

STEPS_PER_ITERATION = 2048
MINIBATCH_SIZE = 256


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Shows the commands above as they are written, and each option's default."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--env", "--environment", default="CartPole-v1", help="a gymnasium id")
    parser.add_argument("--ranks", type=int, default=1, help="how many learners")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
    parser.add_argument("--backend", default="auto", help="auto, nccl, shm or gloo")
    parser.add_argument("--discount", type=float, default=0.99, help="of each later reward")
    parser.add_argument("--target", type=float, help="the mean return to stop at, if not the env's")
    parser.add_argument("--iterations", type=int, default=100, help="give up after this many")
    parser.add_argument(
        "--max-restarts", type=int, default=3, help="how often lost learners are replaced"
    )
    parser.add_argument("--save", type=Path, help="a folder to save to, after each iteration")
    parser.add_argument("--resume", type=Path, help="such a folder, to go on from")
    arguments = parser.parse_args()
    if min(arguments.ranks, arguments.iterations) < 1:
        parser.error("--ranks and --iterations must be at least 1")
    if arguments.target is None:
        with gym.make(arguments.env) as env:
            arguments.target = env.spec and env.spec.reward_threshold
    return arguments


def make_config(arguments: argparse.Namespace) -> PPOConfig:
    config = PPOConfig()
    config.environment(arguments.env)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=8)
    # With 0, the one learner runs in this process, and cannot be lost.
    config.learners(num_learners=arguments.ranks if arguments.ranks > 1 else 0)
    config.training(
        train_batch_size_per_learner=STEPS_PER_ITERATION // arguments.ranks,
        minibatch_size=MINIBATCH_SIZE // arguments.ranks,
        num_epochs=8,
        lr=1e-3,
        gamma=arguments.discount,
        lambda_=0.95,
        vf_clip_param=1e4,
    )
    with gym.make(arguments.env) as env:
        continuous = isinstance(env.action_space, gym.spaces.Box)
    model = DefaultModelConfig(
        fcnet_hiddens=[64, 64], vf_share_layers=False, free_log_std=continuous
    )
    config.rl_module(model_config=model)
    config.reporting(metrics_num_episodes_for_smoothing=20)
    return config.debugging(seed=0)


def build(arguments: argparse.Namespace) -> Algorithm:
    config = make_config(arguments)
    options = {name: vars(arguments)[name] for name in ("device", "backend", "max_restarts")}
    if not arguments.resume:
        # The one line that anyreduce needs. Building the algorithm prints the plan.
        return anyreduce_rllib.configure(config, **options).build_algo()
    # The checkpoint may be from another number of learners.
    sizes = {name: config[name] for name in ("train_batch_size_per_learner", "minibatch_size")}
    return anyreduce_rllib.restore(
        arguments.resume, num_learners=config.num_learners, overrides=sizes, **options
    )


def train(arguments: argparse.Namespace) -> bool:
    # Ray does not find the GPUs of every machine, so it is told what torch sees.
    cpus = max(os.cpu_count() or 1, arguments.ranks)
    ray.init("local", num_cpus=cpus, num_gpus=torch.cuda.device_count(), include_dashboard=False)
    algorithm = build(arguments)
    started = time.monotonic()
    try:
        for _ in range(arguments.iterations):
            result = algorithm.train()
            if arguments.save:
                algorithm.save_to_path(arguments.save)
            iteration = result["training_iteration"]
            mean_return = result["env_runners"].get("episode_return_mean", float("nan"))
            seconds = time.monotonic() - started
            progress = f"iteration {iteration:3}  mean return {mean_return:6.1f}  {seconds:4.0f} s"
            print(progress, flush=True)
            if arguments.target is not None and mean_return >= arguments.target:
                return True
        return False
    finally:
        algorithm.stop()


def main() -> None:
    arguments = parse_arguments()
    try:
        learned = train(arguments)
    except anyreduce.AnyReduceError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if arguments.target is None:
        print(f"Trained. {arguments.env} has no target of its own: give one with --target.")
    elif learned:
        print(f"Learned: the mean return reached {arguments.target:g}.")
    else:
        sys.exit(f"Did not reach a mean return of {arguments.target:g}.")


if __name__ == "__main__":
    main()
