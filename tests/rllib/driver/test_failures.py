"""A learner that dies or raises, and a build that fails."""

import os
import re
from pathlib import Path

import psutil
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import anyreduce
from anyreduce_rllib import configure, restore
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import OLD_RAY, look, on_each, running, small_ppo
from tests.support.clusters import cluster, living_actors
from tests.support.machines import CPU, Host, weights
from tests.support.processes import caught, run, wait_until


def fail_in_the_next_update(learner, how, answered):
    def fail(**_):
        wait_until(answered.exists)  # APPO trains in a thread, which may get here first.
        if how == "raises":
            raise ZeroDivisionError("the first cause")
        psutil.Process().kill()

    learner.compute_losses = fail


def keep_training(algorithm):
    while True:
        algorithm.train()


def lose_a_learner(name, victim, how, backend):
    config = CONFIGS[name]()
    configure(config.learners(num_learners=2), device="auto", backend=backend)
    with running(config.build_algo()) as algorithm:
        learners = algorithm.learner_group
        algorithm.train()
        if how == "is killed while idle":
            psutil.Process(on_each(learners, lambda _: os.getpid())[victim]).kill()
            learners.get_weights()
        else:
            answered = Path("answered").absolute()
            learners.foreach_learner(
                fail_in_the_next_update, remote_actor_ids=[victim], how=how, answered=answered
            )
            answered.touch()
        # The timeout is half an hour, so any answer at all is a prompt one.
        errors = [caught(keep_training, algorithm) for _ in range(2)]
        (answer,) = learners.foreach_learner(
            lambda learner: weights(learner.module["default_policy"]),
            remote_actor_ids=[1 - victim],
        )
        path = algorithm.save_to_path(os.path.abspath("saved"))
    wait_until(lambda: not living_actors())
    fewest = int(OLD_RAY and name == "IMPALA")  # There it refuses a local learner on the CPU.
    with running(restore(path, num_learners=fewest)) as resumed:
        assert torch.equal(on_each(resumed.learner_group, look)[0]["weights"], answer.get())
        resumed.train()
    return [(isinstance(error, anyreduce.CollectiveError), str(error)) for error in errors]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "victim", "how", "backend", "host"),
    [
        ("PPO", 1, "dies", "shm", Host(2, nccl="absent", gloo="no-transport")),  # As on Windows.
        pytest.param(
            "PPO",
            0,
            "dies",
            "nccl",
            Host(2, nccl="working"),
            marks=[pytest.mark.old_releases, pytest.mark.exhaustive],
        ),
        ("IMPALA", 1, "raises", "gloo", Host(gloo="working")),
        ("PPO", 0, "is killed while idle", "shm", CPU),
        ("PPO", 1, "raises", "shm", CPU),
        ("APPO-two-agents", 0, "dies", "shm", CPU),
    ],
    ids=str,
)
def test_train_names_the_cause_and_the_survivor_saves(name, victim, how, backend, host, in_cluster):
    for ours, message in in_cluster(lose_a_learner, name, victim, how, backend):
        if how == "raises":
            assert "ZeroDivisionError: the first cause" in message
        else:
            assert f"Lost learner {victim}" in message
            assert ours


def die_while_saving(learner):
    learner.save_to_path = lambda *_, **__: psutil.Process().kill()


def save_through_a_death():
    with running(configure(small_ppo(num_learners=2)).build_algo()) as algorithm:
        before = on_each(algorithm.learner_group, look)[0]["weights"]
        algorithm.learner_group.foreach_learner(die_while_saving, remote_actor_ids=[0])
        path = algorithm.save_to_path(os.path.abspath("saved"))
    with running(restore(path, "cpu", num_learners=0)) as resumed:
        return before, on_each(resumed.learner_group, look)[0]["weights"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_learner_that_dies_while_saving_is_replaced_by_the_next(in_cluster):
    assert torch.equal(*in_cluster(save_through_a_death))


def freeze_a_learner():
    config = configure(CONFIGS["IMPALA"]().learners(num_learners=2), timeout=10)
    with cluster(), running(config.build_algo()) as algorithm:
        psutil.Process(on_each(algorithm.learner_group, lambda _: os.getpid())[1]).suspend()
        return str(caught(keep_training, algorithm))


@pytest.mark.exhaustive
def test_a_frozen_learner_is_named_at_the_timeout():
    assert re.search("Learner 1 has not answered|Gave up on rank 1", run(freeze_a_learner))


def break_the_thread():
    config = configure(CONFIGS["IMPALA"]())
    with running(config.build_algo()) as algorithm:
        on_each(algorithm.learner_group, lambda learner: setattr(learner, "get_state", None))
        return str(caught(keep_training, algorithm))


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_training_thread_that_dies_between_updates(in_cluster):
    assert "thread that trains this learner has died" in in_cluster(break_the_thread)


class FailsOnOne(PPOTorchLearner):
    def configure_optimizers(self):
        if self._anyreduce.group.rank == 1:
            raise ZeroDivisionError("the first cause")
        super().configure_optimizers()


def fail_to_build():
    config = small_ppo(num_learners=2).training(learner_class=FailsOnOne)
    config.env_runners(num_env_runners=1)
    error = caught(configure(config).build_algo)  # Its traceback holds the Algorithm.
    wait_until(lambda: not living_actors())
    return str(error)


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_failed_build_leaves_no_actor(in_cluster):
    assert "ZeroDivisionError: the first cause" in in_cluster(fail_to_build)
