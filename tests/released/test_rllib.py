"""What RLlib stored under a release opens whole, with no import of the adapter beforehand."""

import importlib
import pickle
import sys

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core.learner.learner import Learner

from tests.released.stored import each_release, learner_state, learner_states, unpacked
from tests.support.clusters import cluster
from tests.support.processes import run

OPTIONS = {"device": "cpu", "backend": "shm", "reduction": "first_gpu", "timeout": 77}

pytestmark = [
    each_release,
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Ray pickles Python's bytecode"),
    pytest.mark.skipif(ray.__version__ < "2.61", reason="they are from a newer Ray"),
]


def adapter():
    """Opening a file must have imported it."""
    return sys.modules["anyreduce_rllib"]


def options_of(config):
    return {name: config.learner_config_dict["anyreduce"][name] for name in OPTIONS}


def open_without_a_cluster(config_file, learner_folder):
    assert "anyreduce_rllib" not in sys.modules
    config = pickle.loads(config_file.read_bytes())
    ours = adapter().configure(PPOConfig()).learner_class
    learner = Learner.from_checkpoint(learner_folder)
    assert config.learner_class is ours
    assert type(learner).__mro__[1:] == ours.__mro__[1:]
    return options_of(config), options_of(learner.config), learner_state(learner)


def test_a_config_and_a_learners_checkpoint(release, tmp_path):
    pickles, _ = unpacked(release, "pickles", tmp_path)
    folder, expected = unpacked(release, "learner", tmp_path)
    opened = run(open_without_a_cluster, pickles / "rllib_config", str(folder))
    assert opened == (OPTIONS, OPTIONS, expected)


def resume(algorithm):
    try:
        opened, result = learner_states(algorithm), algorithm.train()
        plan = adapter().plan_of(algorithm)
        return opened, result["training_iteration"], (plan.backend, plan.reduction)
    finally:
        algorithm.stop()


def resume_both_ways(folder):
    assert "anyreduce_rllib" not in sys.modules
    with cluster():
        as_it_was = resume(Algorithm.from_checkpoint(folder))
        elsewhere = resume(adapter().restore(folder, "cpu", num_learners=0))
        return as_it_was, elsewhere


def test_an_algorithms_checkpoint(release, tmp_path):
    folder, expected = unpacked(release, "algorithm", tmp_path)
    as_it_was, elsewhere = run(resume_both_ways, str(folder))
    assert as_it_was == ([expected] * 2, 2, ("shm", "first_gpu"))
    assert elsewhere == ([expected], 2, ("none", "none"))


def finish(folder):
    with cluster():
        (result,) = tune.Tuner.restore(str(folder), PPO).fit()
        (stored,) = folder.glob("*/checkpoint_000000")
        restore = importlib.import_module("anyreduce_rllib").restore
        return result.error, result.metrics, resume(restore(stored, "cpu"))[1]


def test_an_interrupted_tune_experiment(release, tmp_path):
    folder, expected = unpacked(release, "experiment", tmp_path)
    error, metrics, iteration = run(finish, folder, env={"PYTHONIOENCODING": "utf-8"})
    assert (error, metrics["trial_id"]) == (None, expected["trial_id"])
    assert (metrics["training_iteration"], metrics["iterations_since_restore"]) == (2, 1)
    assert metrics["anyreduce"].items() >= expected["anyreduce"].items()
    assert iteration == 2
