"""Programs that never call configure(), in a process that `anyreduce run` or `enable` serves."""

from unittest import mock

import gymnasium
import pytest
from ray.rllib.algorithms.ppo import PPO

from anyreduce._process import serving
from anyreduce_rllib import configure
from tests.core.intercept import test_serving
from tests.core.intercept.test_no_distributed import JETSON
from tests.core.intercept.test_serving import SCRIPTS, WINDOWS_PC, assert_as_one_process
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, small_ppo, train
from tests.support.machines import CPU, ONE_GPU
from tests.support.processes import caught

OPTED_IN = "anyreduce: RLlib runs as if anyreduce_rllib.configure(config) had been called"
UTF8 = {"PYTHONIOENCODING": "utf-8"}  # Tune prints paths.


def as_if_served(function):
    """The driver is shared with other tests, so it cannot have the hook itself."""
    with mock.patch.object(serving, "has_hooks", True):
        return function()


def train_on_the_gpu(learners):
    return as_if_served(lambda: train(small_ppo(num_learners=learners, num_gpus_per_learner=1)))


@pytest.mark.gpu
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
@pytest.mark.parametrize("learners", [0, 1])
def test_one_gpu_is_used_though_the_clusters_workers_have_no_hook(in_cluster, learners):
    _, before, after = in_cluster(train_on_the_gpu, learners)
    assert_trained_as_one_model(before, after, ["GPU 0"])


def build_without_an_algorithm():
    config, env = small_ppo(num_gpus_per_learner=1), gymnasium.make("CartPole-v1")
    learner, group = config.build_learner(env=env), config.build_learner_group(env=env)
    (member,) = on_each(group, lambda each: each)
    return [(hasattr(each, "_anyreduce"), look(each)["seen_on"]) for each in (learner, member)]


@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
def test_learners_without_an_algorithm_take_the_one_gpu(in_cluster):
    assert in_cluster(as_if_served, build_without_an_algorithm) == [(True, {"GPU 0"})] * 2


def validate_others():
    old_stack = small_ppo().api_stack(False, False)
    own = configure(small_ppo(), device="cpu", backend="shm")
    for config in (old_stack, own):
        config.validate()
    return old_stack.learner_config_dict, own.learner_config_dict["anyreduce"]["backend"]


def ask_for_a_trial():
    trial = small_ppo(num_learners=1, num_gpus_per_learner=1).to_dict()
    PPO.default_resource_request(trial)
    too_many = small_ppo(num_learners=2, num_gpus_per_learner=1).to_dict()
    return list(trial["learner_config_dict"]), str(caught(PPO.default_resource_request, too_many))


@pytest.mark.old_releases
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
def test_only_new_stack_configs_are_opted_in_and_their_trials_too(in_cluster):
    assert in_cluster(as_if_served, validate_others) == ({}, "shm")
    keys, refusal = in_cluster(as_if_served, ask_for_a_trial)
    assert keys == ["anyreduce"]
    assert "the Ray cluster has 1 GPU" in refusal


def test_a_ray_that_the_adapter_refuses_runs_as_stock():
    code = """
import wrapt
rename = lambda module: delattr(module.LearnerGroup, "shutdown")
wrapt.register_post_import_hook(rename, "ray.rllib.core.learner.learner_group")
from ray.rllib.algorithms.ppo import PPOConfig
(config := PPOConfig().environment("CartPole-v1")).validate()
assert config.learner_config_dict == {}
"""
    _, output = test_serving.train("python", "-c", code, host=CPU)
    assert "RLlib is not served, and runs as stock" in output
    assert OPTED_IN not in output


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [JETSON, WINDOWS_PC], ids=str)
def test_a_tune_script_under_run(host):
    learners, output = test_serving.train(SCRIPTS / "with_rllib.py", host=host, env=UTF8)
    assert OPTED_IN in output
    assert [learner["device"] for learner in learners] == ["cuda:0"] * host.gpus
    assert len({learner["visible"] for learner in learners}) == host.gpus
    assert all(learner["weights"].equal(learners[0]["weights"]) for learner in learners)
    assert not learners[0]["weights"].equal(learners[0]["before"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [WINDOWS_PC, JETSON], ids=str)
def test_ray_train_under_run(host):
    ranks, output = test_serving.train(SCRIPTS / "with_ray_train.py", host=host, env=UTF8)
    ranks.sort(key=lambda rank: rank["device"])
    assert_as_one_process(ranks, ("cuda:0", "cuda:1")[: host.gpus])
    assert 'init_process_group("nccl") is served by' in output
