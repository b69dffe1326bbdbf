"""The user's own Learner and RLModule, with two learners proved against one stock learner."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from torch import nn

import anyreduce
from anyreduce_rllib import configure, plan_of
from tests.rllib.runs import cluster, look, on_each, small_ppo
from tests.support.machines import ONE_GPU
from tests.support.processes import caught, run

SPACES = {"observation_space": gym.spaces.Box(-9, 9, (4,)), "action_space": gym.spaces.Discrete(2)}


class Regressor(TorchRLModule):
    def setup(self):
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        self.unused = nn.Parameter(torch.randn(2).double())

    def _forward(self, batch, **kwargs):
        return {"guess": self.layers(batch["obs"].double())[:, 0]}


class Stuck(Regressor):
    def to(self, *args, **kwargs):
        return self


class Regression(TorchLearner):
    def compute_loss_for_module(self, *, module_id, config, batch, fwd_out):
        return (fwd_out["guess"] - batch["rewards"]).square().mean()

    def configure_optimizers_for_module(self, module_id, config=None):
        # Plain SGD, since Adam would hide a sum taken for a mean.
        parameters = list(self.module[module_id].parameters())
        optimizer = torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)


class SkipsTheHook(Regression):
    """Correct under stock DDP, which averages inside backward()."""

    def _update(self, batch):
        fwd_out = self.module.forward_train(batch)
        losses = self.compute_losses(fwd_out=fwd_out, batch=batch)
        self.get_optimizer().zero_grad()
        sum(losses.values()).backward()
        self.get_optimizer().step()
        return fwd_out, losses, {}


def spec(module_class=Regressor):
    return RLModuleSpec(module_class, model_config={}, **SPACES)


def build(config, module_class=Regressor):
    config.rl_module(rl_module_spec=spec(module_class))
    config.learners(add_default_connectors_to_learner_pipeline=False)
    return config.build_learner_group(spaces={"default_policy": tuple(SPACES.values())})


def batch(seed, rows=16):
    observations = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    columns = SampleBatch({"obs": observations, "rewards": observations.sum(axis=1)})
    return MultiAgentBatch({"default_policy": columns}, rows)


def against_one_stock_learner(learner_class, config, grad_clip):
    learners = build(config.training(grad_clip=grad_clip))
    stock = build(small_ppo(learner_class=learner_class).training(grad_clip=grad_clip))
    assert on_each(stock, type) == [learner_class]
    assert all(on_each(learners, lambda learner: isinstance(learner, learner_class)))
    stock.set_weights(learners.get_weights())
    for seed in range(3):
        learners.update(batch=batch(seed))
        stock.update(batch=batch(seed))
    return learners, (on_each(learners, look), on_each(stock, look)[0])


def train_custom_classes():
    with cluster():
        set_before = configure(small_ppo(num_learners=2, learner_class=Regression), device="auto")
        learners, clipped = against_one_stock_learner(Regression, set_before, grad_clip=0.5)
        assert "share a GPU" in plan_of(learners).passed_over["nccl"]
        # Shards with unequal numbers of minibatches must not hang.
        learners.update(batch=batch(9, rows=17), minibatch_size=4, num_epochs=1)
        learners.add_module(module_id="late", module_spec=spec())
        added = on_each(learners, lambda learner: look(learner, "late"))
        learners.shutdown()

        set_after = configure(small_ppo(), device=" cuda:0 ")
        set_after.learners(num_learners=2, learner_class=SkipsTheHook)
        learners, skipping = against_one_stock_learner(SkipsTheHook, set_after, grad_clip=None)
        learners.shutdown()

        stuck = caught(build, configure(small_ppo(learner_class=Regression), device=0), Stuck)
    return clipped, skipping, added, stuck


def test_two_learners_that_share_a_gpu_match_one_stock_learner():
    clipped, skipping, added, stuck = run(train_custom_classes, host=ONE_GPU)
    for learners, stock in (clipped, skipping):
        assert [learner["seen_on"] for learner in learners] == [{"GPU 0"}] * 2
        for learner in learners:
            torch.testing.assert_close(learner["weights"], stock["weights"], rtol=0, atol=1e-10)
    assert [learner["seen_on"] for learner in added] == [{"GPU 0"}] * 2
    assert torch.equal(added[0]["weights"], added[1]["weights"])
    with pytest.raises(anyreduce.PlacementError, match="parameter 'unused' is on cpu"):
        raise stuck
