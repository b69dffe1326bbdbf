"""Every algorithm trains on the GPU as one model, and resumes from its checkpoint."""

import os

import pytest
import torch
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from anyreduce_rllib import configure
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import (
    OLD_RAY,
    assert_trained_as_one_model,
    look,
    on_each,
    running,
)
from tests.support.clusters import cluster, living_actors
from tests.support.machines import ONE_GPU, Host
from tests.support.processes import caught, run, wait_until

WITH_DISTRIBUTED = Host(1)


def train_until_it_moves(algorithm, module_id="default_policy"):
    def look_at_all():
        return on_each(algorithm.learner_group, lambda learner: look(learner, module_id))

    def moved():
        algorithm.train()
        now = look_at_all()
        return None if torch.equal(now[0]["weights"], before[0]["weights"]) else now

    before = look_at_all()
    wait_until(moved)
    algorithm.train()
    return before, look_at_all()


def swap_the_second_agent(algorithm):
    names = ["default_policy", "third"]
    algorithm.add_module(
        "third",
        RLModuleSpec.from_module(algorithm.get_module("second")),
        new_agent_to_module_mapping_fn=lambda agent, *_, **__: names[agent],
        new_should_module_be_updated=names,
    )
    trained = train_until_it_moves(algorithm, "third")
    algorithm.add_module("never_trained", RLModuleSpec.from_module(algorithm.get_module("second")))
    algorithm.remove_module("never_trained")
    algorithm.remove_module("second", new_should_module_be_updated=names)
    return [trained, train_until_it_moves(algorithm, "third")]


def train_each(names, learners):
    stages = {}
    for name in names:
        print("Training", name, flush=True)
        config = configure(CONFIGS[name](), device="cuda:0", timeout=60)
        with running(config.learners(num_learners=learners).build_algo()) as algorithm:
            stages[name] = [train_until_it_moves(algorithm)]
            if config.is_multi_agent:
                stages[name] += swap_the_second_agent(algorithm)
            if name != "SAC-two-agents":  # RLlib cannot save replay metrics of numbered agents.
                algorithm.restore_from_path(algorithm.save_to_path(os.path.abspath(name)))
            stages[name].append(train_until_it_moves(algorithm))
        wait_until(lambda: not living_actors())
    return stages


def case(names, learners, host=ONE_GPU, mark="exhaustive"):
    marks = [getattr(pytest.mark, mark)] if mark else []
    return pytest.param(names.split(), learners, host, marks=marks, id=f"{names}-{learners}-{host}")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("names", "learners", "host"),
    [
        case("PPO-LSTM PPO-CNN PPO-two-agents IMPALA DQN SAC-two-agents", 0, mark=None),
        case("MARWIL", 0, mark=None),
        case("APPO-two-agents", 2, mark="old_releases"),
        case("SAC DreamerV3", 2, mark=None),
        case("APPO-two-agents SAC DreamerV3 BC CQL", 0),
        case("IMPALA SAC", 1),
        case("PPO-LSTM PPO-CNN PPO-two-agents", 2),
        case("IMPALA DQN", 2),
        case("IMPALA-aggregators", 2),
        case("BC", 2),
        case("MARWIL", 2),
        case("CQL", 2),
        case("APPO-two-agents SAC", 2, WITH_DISTRIBUTED),
    ],
)
def test_they_train_as_one_model(names, learners, host, in_cluster):
    for name, stages in in_cluster(train_each, names, learners).items():
        for before, after in stages:
            assert_trained_as_one_model(before, after, ["GPU 0"] * max(learners, 1))
            if "curr_log_alpha" in before[0]["adapted"]:
                assert after[0]["adapted"] != before[0]["adapted"]
        first, last = stages[0][0][0]["adapted"], stages[-1][1][0]["adapted"]
        assert last != first or not first or name == "BC"


def read_offline_data_into_a_local_learner():
    with cluster(num_cpus=6):
        refusal = caught(configure(CONFIGS["BC"](), device="cuda").build_algo)
        with running(configure(CONFIGS["BC"](), device="cpu").build_algo()) as algorithm:
            return str(refusal), train_until_it_moves(algorithm)


if OLD_RAY:  # Not a skip, which would be noise on every other Ray.

    @pytest.mark.exhaustive
    @pytest.mark.old_releases
    def test_offline_data_reaches_a_local_learner_on_the_cpu_and_a_gpu_is_refused():
        refusal, trained = run(read_offline_data_into_a_local_learner, host=ONE_GPU)
        assert "Use num_learners=1" in refusal
        assert_trained_as_one_model(*trained, ["cpu"])
