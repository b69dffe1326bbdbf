"""The option under Tune."""

import os
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPO

import anyreduce
from anyreduce_rllib import configure
from tests.rllib.runs import cluster, small_ppo
from tests.support.machines import Host
from tests.support.processes import caught, run


def gpus_reserved(config):
    return [bundle.get("GPU", 0) for bundle in PPO.default_resource_request(config).bundles]


def sweep():
    with cluster(num_cpus=4):
        sampling_on_a_gpu = small_ppo().env_runners(num_gpus_per_env_runner=0.25)
        assert gpus_reserved(configure(small_ppo(), device="cuda")) == [1]
        assert gpus_reserved(configure(small_ppo(num_learners=4), device="auto")) == [0] + [0.5] * 4
        assert gpus_reserved(configure(sampling_on_a_gpu)) == [0.25]
        too_many = caught(gpus_reserved, configure(small_ppo(num_learners=3), device="cuda"))
        assert "the Ray cluster has 2 GPUs" in str(too_many)

        config = small_ppo(num_learners=2, num_gpus_per_learner=0.5)
        configure(config, backend=tune.grid_search(["shm", "Gloo"]))
        tuner = tune.Tuner(
            PPO,
            param_space=config,
            run_config=tune.RunConfig(
                stop={"training_iteration": 2}, storage_path=os.path.abspath("runs"), verbose=0
            ),
        )
        return [(result.error, result.metrics, events_of(result)) for result in tuner.fit()]


def events_of(result):
    (file,) = Path(result.path).glob("events.out.tfevents.*")
    return file.read_bytes()


def test_two_trials_at_once_each_with_its_own_backend():
    trials = run(sweep, host=Host(2), env={"PYTHONIOENCODING": "utf-8"})  # Tune prints paths.
    for (error, metrics, events), backend in zip(trials, ["shm", "gloo"], strict=True):
        assert error is None
        assert metrics["training_iteration"] == 2
        assert metrics["anyreduce"].items() >= {"device": "cuda:0", "backend": backend}.items()
        assert 0 < metrics["anyreduce"]["communication_share"] < 1
        assert b"anyreduce/communication_share" in events
        assert f"anyreduce/learners/cuda/{backend}".encode() in events


def test_search_spaces_are_checked_and_need_a_tuner():
    with pytest.raises(anyreduce.OptionError, match="backend='mpi' is unknown"):
        configure(small_ppo(), backend=tune.grid_search(["shm", "mpi"]))
    with pytest.raises(anyreduce.OptionError, match="device is a search space"):
        configure(small_ppo(), device=tune.choice(["cpu", "cuda"])).build_algo()
