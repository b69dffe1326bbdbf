"""Small PPO runs, and what their learners really hold."""

import contextlib
import os
import subprocess

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig

import anyreduce_rllib
from tests.support.machines import weights, whereabouts


@contextlib.contextmanager
def cluster(**resources):
    resources = {"num_cpus": 2, "num_gpus": torch.cuda.device_count(), **resources}
    if "WINEPREFIX" in os.environ:  # Wine cannot send Ctrl-Break, which Ray stops processes with.
        ray._private.services.ConsolePopen.terminate = subprocess.Popen.terminate
    ray.init(include_dashboard=False, object_store_memory=100 << 20, **resources)
    try:
        yield
    finally:
        ray.shutdown()


def small_ppo(**learners):
    # No seed: learners start apart, so the initial broadcast matters.
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .learners(**learners)
        .training(train_batch_size_per_learner=128, minibatch_size=32, num_epochs=2)
        .rl_module(model_config={"fcnet_hiddens": [16]})
    )


def on_each(learner_group, function):
    return [result.get() for result in learner_group.foreach_learner(function)]


def look(learner, module_id="default_policy"):
    module = learner.module[module_id]
    return {"seen_on": whereabouts(module), "weights": weights(module)}


def train(config):
    """The plan, and each learner's parameters before and after an iteration."""
    algorithm = config.build_algo()
    try:
        before = on_each(algorithm.learner_group, look)
        algorithm.train()
        return anyreduce_rllib.plan_of(algorithm), before, on_each(algorithm.learner_group, look)
    finally:
        algorithm.stop()


def assert_trained_as_one_model(before, after, places):
    assert [learner["seen_on"] for learner in after] == [{place} for place in places]
    assert not torch.equal(after[0]["weights"], before[0]["weights"])
    assert all(torch.equal(learner["weights"], after[0]["weights"]) for learner in after)
