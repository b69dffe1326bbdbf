"""The RLlib jobs that the benchmarks time."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_env import make_multi_agent

TWO_BY_64 = {"fcnet_hiddens": [64, 64], "vf_share_layers": False}


class Images(gym.Env[Any, Any]):
    """Sixteen frames of noise, of 64 x 64 x 4, in episodes of 100 steps."""

    def __init__(self, config: object = None) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (64, 64, 4))
        self.action_space = gym.spaces.Discrete(4)
        self.frames = np.random.default_rng(0).random((16, 64, 64, 4), np.float32)

    def reset(self, *, seed: int | None = None, options: object = None) -> Any:
        self.steps = 0
        return self.frames[0].copy(), {}

    def step(self, action: int) -> Any:
        self.steps += 1
        reward = float(action == self.steps % 4)
        return self.frames[self.steps % 16].copy(), reward, self.steps == 100, False, {}


def ppo(envs: int = 1, env: Any = "CartPole-v1") -> Any:
    config = PPOConfig().environment(env).debugging(seed=1)
    return config.env_runners(num_env_runners=0, num_envs_per_env_runner=envs)


def defaults() -> Any:
    return ppo().training(train_batch_size_per_learner=1000)


def example(env: Any = "CartPole-v1") -> Any:
    """The settings of examples/ppo_rllib.py."""
    config = ppo(8, env).rl_module(model_config=TWO_BY_64)
    config.training(train_batch_size_per_learner=2048, minibatch_size=256, num_epochs=8)
    return config.training(lr=1e-3, lambda_=0.95, vf_clip_param=1e4)


def like_stable_baselines(envs: int) -> Any:
    config = ppo(envs).rl_module(model_config=TWO_BY_64)
    config.training(train_batch_size_per_learner=2048, minibatch_size=128, num_epochs=4)
    return config.training(use_kl_loss=False, lr=3e-4, grad_clip=0.5)


def with_two_learners() -> Any:
    config = example().env_runners(num_env_runners=2).learners(num_learners=2)
    return config.training(train_batch_size_per_learner=1024, minibatch_size=128)


def with_a_filter() -> Any:
    return example().env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())


def with_an_lstm() -> Any:
    lstm = {"use_lstm": True, "lstm_cell_size": 64, "max_seq_len": 20}
    return example().rl_module(model_config=TWO_BY_64 | lstm)


def with_images() -> Any:
    filters = [[16, 8, 4], [32, 4, 2], [64, 3, 2]]
    model = {"conv_filters": filters, "head_fcnet_hiddens": [256], "vf_share_layers": True}
    config = ppo(4, Images).rl_module(model_config=model)
    return config.training(train_batch_size_per_learner=512, minibatch_size=128, num_epochs=2)


def with_two_agents() -> Any:
    config = example(make_multi_agent("CartPole-v1")).environment(env_config={"num_agents": 2})
    config.training(train_batch_size_per_learner=1024)
    return config.multi_agent(policies={"0", "1"}, policy_mapping_fn=lambda agent, *_: str(agent))


def replaying(config: Any, env: str, steps: int) -> Any:
    config.environment(env).env_runners(num_env_runners=0).debugging(seed=1)
    config.training(num_steps_sampled_before_learning_starts=steps)
    return config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=steps)


LIKE_STABLE_BASELINES = {
    "1-env": lambda: like_stable_baselines(1),
    "16-envs": lambda: like_stable_baselines(16),
}
JOBS: dict[str, Callable[[], Any]] = {
    "defaults": defaults,
    "example": example,
    **LIKE_STABLE_BASELINES,
    "remote": lambda: example().env_runners(num_env_runners=1).learners(num_learners=1),
    "two-learners": with_two_learners,
    "continuous": lambda: example("Pendulum-v1"),
    "filter": with_a_filter,
    "lstm": with_an_lstm,
    "images": with_images,
    "two-agents": with_two_agents,
    "dqn": lambda: replaying(DQNConfig(), "CartPole-v1", 50),
    "sac": lambda: replaying(SACConfig(), "Pendulum-v1", 20),
}
