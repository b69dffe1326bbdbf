"""Small jobs for the fast paths, and all that a run of one must share with its twin."""

import collections
import copy
import dataclasses
import re
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.algorithms import dqn, ppo, sac
from ray.rllib.callbacks.callbacks import RLlibCallback

from anyreduce_rllib import configure
from tests.rllib.runs import running
from tests.rllib.twins import Game, Walk, observe, seeded, start_alike

STEPS = 48  # In each iteration.
MODEL = {"fcnet_hiddens": [8, 8], "vf_share_layers": False}
LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
CNN = {"conv_filters": [[2, 3, 2]], "head_fcnet_hiddens": [4]}
# What the user's code has seen, in this process.
SEEN = collections.defaultdict(list)
_IS_TIMED = re.compile("time|throughput|_sec_|connector/|/sample$")


class Spaces(Walk):
    """A Walk with any spaces. It is paid for the actions as they reach it, and ends in two ways."""

    def __init__(self, config):
        super().__init__(config)
        self.observation_space = config.get("observations", Walk.observation_space)
        self.action_space = config.get("actions", self.action_space)

    def observe(self):
        self.observation_space.seed(np.random.randint(1000))
        return self.observation_space.sample()

    def step(self, action):
        observation, reward, ended, _, _ = super().step(sum(map(np.sum, tree.flatten(action))))
        is_cut = ended and np.random.rand() < 0.5
        return observation, reward, ended and not is_cut, is_cut, {"left": self.left}


class KeepsEpisodes(RLlibCallback):
    def on_sample_end(self, *, samples, **_):
        for episode in samples:
            for own in getattr(episode, "agent_episodes", {None: episode}).values():
                buffers = {"obs": own.observations, "actions": own.actions, "rewards": own.rewards}
                buffers |= own.extra_model_outputs
                SEEN["episodes"].append({name: each.data for name, each in buffers.items()})


def small(config=None, model=MODEL, env=Spaces, **rules):
    """PPO by default, in minibatches that do not divide the batch, and with much to clip."""
    if config is None:
        config = ppo.PPOConfig().training(train_batch_size=STEPS, minibatch_size=20, num_epochs=3)
        config.training(lr=0.03, clip_param=0.02, vf_clip_param=4, vf_loss_coeff=0.7)
    rules = {"longest": 9, "observations": gym.spaces.Box(-2, 2, (3,))} | rules
    config.environment(env, env_config=rules).rl_module(model_config=model)
    return config.env_runners(num_env_runners=0, num_envs_per_env_runner=3).callbacks(KeepsEpisodes)


def replaying(config, **rules):
    config._train_batch_size_per_learner = None
    config.training(train_batch_size=8, num_steps_sampled_before_learning_starts=12, n_step=2)
    config.env_runners(rollout_fragment_length=4).reporting(min_sample_timesteps_per_iteration=36)
    return small(config, {"fcnet_hiddens": [8], "head_fcnet_hiddens": []}, **rules)


def dqn_job():
    return replaying(dqn.DQNConfig().training(lr=0.01, epsilon=[[0, 1.0], [STEPS, 0.1]]))


def sac_job():
    return replaying(sac.SACConfig(), continuous=True)


def two_agents(*, in_turns=False, model=MODEL):
    config = small(model=model, env=Game, in_turns=in_turns).env_runners(num_envs_per_env_runner=1)
    return config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)


@dataclasses.dataclass
class Job:
    """`uses` and `avoids` name fast paths. Stock is no twin for a recurrent critic."""

    config: Callable
    uses: str = ""
    avoids: str = ""
    prepare: Callable = lambda algorithm: None
    stock_is_right: bool = True


def seed(learner):
    np.random.seed(0)
    torch.manual_seed(0)


def reported(result):
    parts = {name: result.get(name, {}) for name in ("env_runners", "learners", "replay_buffer")}
    flat = {"/".join(map(str, path)): value for path, value in tree.flatten_with_path(parts)}
    return {
        name: float(value)
        for name, value in flat.items()
        if not _IS_TIMED.search(name.replace("lifetime", "").replace("timestep", ""))
    }


def run_job(job, *, stock=False, **options):
    """Return what is observed after each of three iterations, and the last one's paths."""
    config = seeded(job.config(), keeps_minibatches=True)
    with running((config if stock else configure(config, **options)).build_algo()) as algorithm:
        (group := algorithm.learner_group).foreach_learner(start_alike)
        group.foreach_learner(seed)
        algorithm.env_runner_group.sync_weights(None, group, inference_only=True)
        job.prepare(algorithm)
        stages = {}
        for iteration in range(3):
            SEEN.clear()
            if algorithm.local_replay_buffer is not None:
                algorithm.local_replay_buffer.rng = np.random.default_rng(iteration)
            result = algorithm.train()
            stages[str(iteration)] = observe(algorithm) | {
                "seen": copy.deepcopy(dict(SEEN)),
                "types": [str(np.asarray(each).dtype) for each in tree.flatten(SEEN["episodes"])],
                "results": reported(result),
                "next random numbers": (np.random.rand(), torch.rand(()).item()),
            }
    paths = {} if stock else result["anyreduce"]["fast_paths"]
    return stages, {name for name in paths if paths[name]}


def run_with_twin(job, device="cpu"):
    """Stock leaves a local runner on the CPU, and sends a remote learner its episodes reordered."""
    is_stock = job.stock_is_right and device == "cpu" and not job.config().num_learners
    twin, none = run_job(job, stock=is_stock, device=device, fast_paths=False)
    assert not none
    return *run_job(job, device=device), twin
