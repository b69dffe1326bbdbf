"""Checkpoints that travel: to other hardware, and from stock RLlib."""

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
from tests.support.machines import CPU, ONE_GPU, Host
from tests.support.processes import ODD_NAME, caught, run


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


def restore_under_another_setting():
    path = os.path.abspath("saved")
    train_and_save(configure(small_ppo(), device="cpu").build_algo(), path)
    with running(configure(small_ppo().training(kl_coeff=4.0)).build_algo()) as changed:
        changed.restore_from_path(path)  # As population-based training does.
        return on_each(changed.learner_group, look)[0], caught(restore, f"{path}/learner_group")


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_changed_coefficient_starts_afresh_and_a_part_of_a_checkpoint_is_refused(in_cluster):
    learner, refusal = in_cluster(restore_under_another_setting)
    assert learner["adapted"] == {"curr_kl_coeffs_per_module": 4.0}
    with pytest.raises(anyreduce.OptionError, match="not the checkpoint of an Algorithm"):
        raise refusal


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
