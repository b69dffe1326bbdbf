"""PPO trains where it was asked to, judged by the parameters themselves."""

import os
from unittest import mock

import pytest

from anyreduce_rllib import configure, plan_of
from tests.rllib.runs import (
    OLD_RAY,
    assert_trained_as_one_model,
    look,
    on_each,
    running,
    small_ppo,
    train,
)
from tests.support.machines import ADAPTER_HOSTS, CPU, ONE_GPU, Host, expected_gpus


def train_on_one_gpu():
    return [train(configure(small_ppo(num_learners=n, num_gpus_per_learner=1))) for n in (0, 1)]


@pytest.mark.gpu
@pytest.mark.old_releases
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
def test_one_gpu_needs_no_torch_distributed(in_cluster):
    for plan, before, after in in_cluster(train_on_one_gpu):
        assert plan.backend == "none"
        assert_trained_as_one_model(before, after, ["GPU 0"])


def train_on_two_gpus(backend="auto"):
    return train(configure(small_ppo(num_learners=2), device="gpu", backend=backend))


@pytest.mark.parametrize(("host", "backend", "against_nccl"), ADAPTER_HOSTS, ids=str)
def test_two_gpus(host, backend, against_nccl, in_cluster):
    plan, before, after = in_cluster(train_on_two_gpus)
    gpus = [rank.physical_gpu for rank in plan.ranks]
    assert sorted(gpus) == sorted(expected_gpus(host))
    assert plan.backend == backend
    assert against_nccl in plan.passed_over["nccl"] if against_nccl else not plan.passed_over
    assert_trained_as_one_model(before, after, [f"GPU {gpu}" for gpu in gpus])


@pytest.mark.exhaustive
@pytest.mark.old_releases
@pytest.mark.parametrize("host", [Host(2, nccl="absent", gloo="crashes-on-gpu")], ids=str)
def test_two_gpus_over_a_gloo_that_crashes_on_gpu_tensors(in_cluster):
    plan, before, after = in_cluster(train_on_two_gpus, "gloo")
    assert plan.backend == "gloo"
    assert_trained_as_one_model(before, after, ["GPU 0", "GPU 1"])


def adapt_kl_coefficient(learner):
    """Left alone, the first learner would halve its coefficient, and the second raise its own."""
    coefficient = learner.curr_kl_coeffs_per_module["default_policy"]
    before, kl = coefficient.item(), [0.0, 0.05][learner._anyreduce.group.rank]
    learner.metrics.log_value(("default_policy", "mean_kl_loss"), kl, window=1)
    learner.after_gradient_based_update(timesteps={})
    return coefficient.item() / before


def train_on_the_cpu():
    with running(configure(small_ppo(num_learners=2)).build_algo()) as algorithm:
        learners = algorithm.learner_group
        before = on_each(learners, look)
        backend = algorithm.train()["anyreduce"]["backend"]
        return backend, before, on_each(learners, look), on_each(learners, adapt_kl_coefficient)


@pytest.mark.wine
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_two_cpu_learners_adapt_to_their_mean_kl_divergence(in_cluster):
    backend, before, after, factors = in_cluster(train_on_the_cpu)
    assert backend == "shm"
    assert_trained_as_one_model(before, after, ["cpu", "cpu"])
    # Older Rays adapt only within an update.
    assert factors == pytest.approx([1 if OLD_RAY else 1.5] * 2)


def plan_under(variables):
    """The cluster has started without them."""
    config = configure(small_ppo(num_learners=2))
    with mock.patch.dict(os.environ, variables), running(config.build_algo()) as algorithm:
        return plan_of(algorithm)


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_the_drivers_variables_reach_the_learners(in_cluster):
    assert in_cluster(plan_under, {"ANYREDUCE_REDUCTION": "sharded"}).reduction == "sharded"
    assert in_cluster(plan_under, {"ANYREDUCE_BACKEND": "gloo"}).backend == "gloo"
