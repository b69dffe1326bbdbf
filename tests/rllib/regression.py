"""A user's own RLModule and Learner, in float64, so that updates can be compared exactly."""

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import nn

SPACES = {"observation_space": gym.spaces.Box(-9, 9, (4,)), "action_space": gym.spaces.Discrete(2)}


class Regressor(TorchRLModule):
    def setup(self):
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.unused = nn.Parameter(torch.randn(2).double())

    def _forward(self, batch, **kwargs):
        # Older Rays leave the columns of a ready-made batch in NumPy.
        observations = torch.as_tensor(batch["obs"]).to(self.unused)
        return {"guess": self.layers(observations)[:, 0]}


class Regression(TorchLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        rewards = torch.as_tensor(batch["rewards"]).to(fwd_out["guess"])
        return (fwd_out["guess"] - rewards).square().mean()

    def configure_optimizers_for_module(self, module_id, config=None):
        # Plain SGD, since Adam would hide a sum taken for a mean.
        parameters = list(self.module[module_id].parameters())
        optimizer = torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)


def spec(module_class=Regressor):
    return RLModuleSpec(module_class, model_config={}, **SPACES)


def build(config, module_class=Regressor):
    config.rl_module(rl_module_spec=spec(module_class))
    config.add_default_connectors_to_learner_pipeline = False
    return config.build_learner_group(spaces={"default_policy": tuple(SPACES.values())})


def batch(seed, rows=16, **rows_of_others):
    def columns(rows):
        observations = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
        columns = {"obs": observations, "rewards": observations.sum(axis=1)}
        return SampleBatch(columns)

    by_module = {"default_policy": rows, **rows_of_others}
    return MultiAgentBatch({name: columns(count) for name, count in by_module.items()}, rows)
