"""Checkpoints that travel: to other hardware, from stock RLlib, and to it."""

import os

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.algorithm import Algorithm

import anyreduce
from anyreduce_rllib import configure, plan_of, restore
from tests.rllib.runs import (
    assert_trained_as_one_model,
    look,
    on_each,
    optimizer_state,
    running,
    small_ppo,
)
from tests.support.clusters import cluster
from tests.support.machines import ONE_GPU, Host
from tests.support.processes import ODD_NAME, Job, run


def snapshot(algorithm):
    learners = algorithm.learner_group
    return {"learners": on_each(learners, look), "optimizer": optimizer_state(learners)}


def train_and_save(algorithm, path):
    with running(algorithm):
        opened = snapshot(algorithm)
        iteration = algorithm.train()["training_iteration"]
        algorithm.save_to_path(path)
        return {"opened": opened, "saved": snapshot(algorithm), "iteration": iteration}


def assert_resumed(earlier, later, places, coefficients=True):
    saved, opened = earlier["saved"], later["opened"]
    for learner in opened["learners"]:
        assert torch.equal(learner["weights"], saved["learners"][0]["weights"])
        assert learner["adapted"] == saved["learners"][0]["adapted"] or not coefficients
    assert len(tree.flatten(saved["optimizer"])) > 10
    tree.map_structure(np.testing.assert_array_equal, opened["optimizer"], saved["optimizer"])
    assert later["iteration"] == earlier["iteration"] + 1
    assert_trained_as_one_model(opened["learners"], later["saved"]["learners"], places)


def start_in_stock(path):
    with cluster():
        config = small_ppo(num_gpus_per_learner=1, num_learners=1)
        return train_and_save(config.build_algo(), path)


def resume(source, path, *arguments, **options):
    with cluster():
        return train_and_save(restore(os.path.relpath(source), *arguments, **options), path)


def resume_twice(source, path):
    with cluster():
        first = train_and_save(restore(source, num_learners=0, timeout=77), path + " too")
        algorithm = Algorithm.from_checkpoint(path + " too")
        assert algorithm.config.learner_config_dict["anyreduce"]["timeout"] == 77
        assert plan_of(algorithm).ranks[0].device == "cuda:0"
        return first, train_and_save(algorithm, path)


@pytest.mark.gpu
@pytest.mark.old_releases
def test_from_stock_on_a_gpu_to_two_cpu_learners_and_back(tmp_path):
    first, second, third = (str(tmp_path / f"{ODD_NAME}{number}") for number in range(3))
    stock = run(start_in_stock, first, host=Host(1, nccl="working"))
    assert stock["saved"]["learners"][0]["seen_on"] == {"GPU 0"}

    on_cpus = run(resume, first, second, num_learners=2)
    assert_resumed(stock, on_cpus, ["cpu", "cpu"], coefficients=False)  # Stock saves none.
    assert on_cpus["saved"]["learners"][0]["adapted"] != on_cpus["opened"]["learners"][0]["adapted"]

    back, again = run(resume_twice, second, third, host=ONE_GPU)
    assert_resumed(on_cpus, back, ["GPU 0"])
    assert_resumed(back, again, ["GPU 0"])


WITHOUT_US = """
import sys

class NotInstalled:
    def find_spec(name, *_):
        if name.startswith("anyreduce"):
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NotInstalled)
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule

module = RLModule.from_checkpoint(sys.argv[1] + "/learner_group/learner/rl_module/default_policy")
print("Sum", float(sum(parameter.double().sum() for parameter in module.parameters())))
print("Iteration", Algorithm.from_checkpoint(sys.argv[1]).train()["training_iteration"])
"""


def save_one_iteration(path):
    with cluster():
        stages = train_and_save(configure(small_ppo(), device="cpu").build_algo(), path)
        with running(configure(small_ppo().training(kl_coeff=4.0)).build_algo()) as changed:
            changed.restore_from_path(path)  # As population-based training does.
            (learner,) = on_each(changed.learner_group, look)
            assert learner["adapted"] == {"curr_kl_coeffs_per_module": 4.0}
        return stages


@pytest.mark.slow
def test_stock_opens_it_where_we_are_not_installed(tmp_path):
    saved = run(save_one_iteration, str(tmp_path))["saved"]["learners"][0]["weights"]
    with Job() as job:
        job.start("-c", WITHOUT_US, tmp_path)
        job.wait()
        printed = dict(
            line.split()[:2] for line in job.output().splitlines() if " " in line.strip()
        )
    assert float(printed["Sum"]) == pytest.approx(float(saved.double().sum()))
    assert printed["Iteration"] == "2"
    for file in tmp_path.rglob("*.*"):
        assert b"RankFacts" not in file.read_bytes()  # The plan is never stored.

    with pytest.raises(anyreduce.OptionError, match="not the checkpoint of an Algorithm"):
        restore(tmp_path / "learner_group")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"path": "nowhere"}, "nowhere does not exist"),
        ({"path": None}, "takes a checkpoint or its path"),
        ({"path": ".", "num_learners": -1}, "num_learners=-1 cannot be used"),
        ({"path": ".", "learners": 1}, "Did you mean 'num_learners'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(anyreduce.OptionError, match=words):
        restore(**arguments)
