"""Env runners, tasks, the old stack's option, and GPUs that are not CUDA's."""

import logging
import sys

import pytest
import ray
import torch
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from anyreduce._devices.discovery import Machine
from anyreduce_rllib import configure
from anyreduce_rllib._placement import place_learner
from tests.rllib.algorithms import CONFIGS, with_two_agents
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, running, small_ppo, train
from tests.support.clusters import cluster
from tests.support.machines import Host, placement
from tests.support.processes import Job, caught, run, wait_until


def runners_of(group):
    return group.foreach_env_runner(lambda runner: placement(runner.module))


def place_everything():
    logging.basicConfig(stream=sys.stdout)
    found = {}
    with cluster(num_cpus=4):
        found["old option"] = train(configure(small_ppo().resources(num_gpus=1)))[1:]

        config = small_ppo(num_gpus_per_learner=1, local_gpu_idx=1)
        config.env_runners(num_gpus_per_env_runner=0.25)
        config.evaluation(
            evaluation_interval=1, evaluation_num_env_runners=1, evaluation_duration=1
        )
        with running(configure(config).build_algo()) as algorithm:
            assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] > 0
            found["learner"] = on_each(algorithm.learner_group, look)[0]["seen_on"]
            found["sampling"] = runners_of(algorithm.env_runner_group)
            found["evaluating"] = runners_of(algorithm.eval_env_runner_group)

        agents = with_two_agents(small_ppo()).env_runners(num_gpus_per_env_runner=1)
        with running(configure(agents).build_algo()) as algorithm:
            algorithm.add_module("late", RLModuleSpec.from_module(algorithm.get_module("second")))
            found["added"] = placement(algorithm.env_runner.module["late"])

        config.evaluation(evaluation_num_env_runners=9)
        found["too many"] = str(caught(config.build_algo))
    return found


@pytest.mark.gpu
@pytest.mark.old_releases
def test_env_runners_local_gpu_idx_and_the_option_of_the_old_stack():
    with Job(place_everything, host=Host(2), cards_each=2) as job:
        job.start()
        (found,) = job.results(1)
        assert job.output().count("ignores resources(num_gpus=1)") == 1
    assert_trained_as_one_model(*found["old option"], ["GPU 0"])
    assert found["learner"] == {"GPU 1"}
    assert found["sampling"] == [{"GPU 1"}]
    assert found["added"] == {"GPU 0"}
    local_copy, remote = found["evaluating"]
    assert local_copy == {"cpu"}
    assert remote in ({"GPU 0"}, {"GPU 1"})
    assert "2.25 GPUs for env runners was asked for" in found["too many"]


def place_the_driver_and_its_actors():
    runners = small_ppo(num_gpus_per_learner=1)
    runners.env_runners(num_env_runners=2, num_gpus_per_env_runner=0.5)
    configs = {
        "local learner": runners,
        "on GPU 1": runners.copy().learners(local_gpu_idx=1),
        "no room": runners.copy().env_runners(num_gpus_per_env_runner=0.6),
        "local runner": small_ppo(num_learners=1, num_gpus_per_learner=1).env_runners(
            num_gpus_per_env_runner=1
        ),
    }
    found = {}
    with cluster(num_cpus=4):
        for name, config in configs.items():
            with running(configure(config).build_algo()) as algorithm:
                (learner,) = on_each(algorithm.learner_group, look)
                places = set().union(*runners_of(algorithm.env_runner_group)) - {"cpu"}
                found[name] = learner["seen_on"], places
            wait_until(lambda: ray.available_resources().get("GPU") == 2)
    return found


@pytest.mark.gpu
@pytest.mark.old_releases
def test_actors_leave_the_drivers_gpu_alone_if_there_is_another():
    assert run(place_the_driver_and_its_actors, host=Host(2), cards_each=2) == {
        "local learner": ({"GPU 0"}, {"GPU 1"}),
        "on GPU 1": ({"GPU 1"}, {"GPU 0"}),
        "no room": ({"GPU 0"}, {"GPU 0", "GPU 1"}),
        "local runner": ({"GPU 1"}, {"GPU 0"}),
    }


def build_inside_tasks():
    config = configure(small_ppo(num_gpus_per_learner=1))
    with cluster():
        holder = ray.util.placement_group([{"GPU": 1}])  # So that the task gets the other GPU.
        ray.get(holder.ready())
        given = ray.remote(num_gpus=1)(lambda: (ray.get_gpu_ids(), train(config))).remote()
        masked = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}  # As most Rays do for such a task.
        denied = ray.remote(runtime_env=masked)(lambda: caught(train, config)).remote()
        return ray.get([given, denied])


@pytest.mark.exhaustive
def test_an_algorithm_built_inside_a_task():
    ((gpu,), (_, before, after)), denied = run(build_inside_tasks, host=Host(2))
    assert_trained_as_one_model(before, after, [f"GPU {gpu}"])
    assert "reserved no GPU. Give it num_gpus=1" in str(denied)


MAC = Machine("2.13.0", cuda_build=False, gpu_count=0, has_mps=True)
INTEL = Machine("2.13.0", cuda_build=False, gpu_count=0, xpu_count=2)


@pytest.mark.parametrize(
    ("machine", "device", "learners", "expected"),
    [
        (MAC, "mps", 0, "mps:0"),
        (MAC, "auto", 1, "mps:0"),
        (MAC, "auto", 2, "cpu"),
        (INTEL, "gpu", 1, "xpu:0"),
        (INTEL, "xpu:1", 0, "xpu:1"),
    ],
)
def test_the_choice_of_mps_and_xpu(machine, device, learners, expected):
    # Ray counts these as GPUs too, so one may be reserved.
    config = configure(small_ppo(num_learners=learners, num_gpus_per_learner=1), device=device)
    facts = place_learner(config, machine)
    assert facts.device == expected
    assert facts.note == ("mps serves one learner only" if expected == "cpu" else None)


def test_impalas_default_of_one_gpu_is_no_demand():
    config = configure(CONFIGS["IMPALA"]().learners(num_learners=1))
    config.validate()
    assert config.num_gpus_per_learner == min(torch.cuda.device_count(), 1)
