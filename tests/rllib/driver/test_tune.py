"""The option under Tune."""

import functools
import json
import os
import pickle
from pathlib import Path

import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPO

import anyreduce
from anyreduce_rllib import configure
from tests.rllib.runs import small_ppo
from tests.support.clusters import cluster
from tests.support.machines import ONE_GPU, Host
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


@pytest.mark.exhaustive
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


def test_a_trial_config_that_went_through_json_still_imports_the_plugin():
    trial = {"learner_config_dict": configure(small_ppo()).learner_config_dict}
    trial = json.loads(json.dumps(trial))
    assert b"anyreduce_rllib._settings" not in pickle.dumps(trial)
    PPO.default_resource_request(trial)
    assert b"anyreduce_rllib._settings" in pickle.dumps(trial)


def fail_the_second_iteration_once(*, result, marker, **_):
    if result["training_iteration"] == 2 and not marker.exists():
        marker.touch()
        raise ZeroDivisionError


def fail_and_resume():
    failure = functools.partial(fail_the_second_iteration_once, marker=Path("failed").absolute())
    config = configure(small_ppo().callbacks(on_train_result=failure), device="cuda")
    run_config = tune.RunConfig(
        name="run",
        storage_path=os.getcwd(),
        stop={"training_iteration": 3},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    with cluster():
        assert tune.Tuner(PPO, param_space=config, run_config=run_config).fit().errors
        tuner = tune.Tuner.restore(
            os.path.abspath("run"), PPO, resume_errored=True, param_space=config
        )
        return tuner.fit()[0].metrics


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_restored_tuner_keeps_the_option():
    metrics = run(fail_and_resume, host=ONE_GPU, env={"PYTHONIOENCODING": "utf-8"})
    assert (metrics["training_iteration"], metrics["anyreduce"]["device"]) == (3, "cuda:0")
