"""What RLlib stored under a release opens whole, with no import of the adapter beforehand."""

import importlib
import pickle
import shutil
import sys

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.core.learner.learner import Learner

from tests.released.stored import (
    buffer_state,
    each_release,
    each_release_with,
    learner_state,
    learner_states,
    pickles_in,
    plain,
    unpacked,
)
from tests.support.clusters import cluster
from tests.support.machines import CPU, ONE_GPU
from tests.support.processes import run

OPTIONS = {"device": "cpu", "backend": "shm", "reduction": "first_gpu", "timeout": 77}

pytestmark = [
    pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Ray pickles Python's bytecode"),
    pytest.mark.skipif(ray.__version__ < "2.61", reason="they are from a newer Ray"),
]


def adapter():
    """Opening a file must have imported it."""
    return sys.modules["anyreduce_rllib"]


def options_of(config):
    return {name: config.learner_config_dict["anyreduce"][name] for name in OPTIONS}


def unpack_all(release, folder):
    for archive in release.glob("*.zip"):
        shutil.unpack_archive(archive, folder / archive.stem)


def open_every_pickle(folder):
    outcomes = []
    for file, data in pickles_in(folder):
        try:
            pickle.loads(data)
            outcomes.append((file, None))
        except Exception as error:
            outcomes.append((file, repr(error)))
    return outcomes


@each_release
def test_every_pickle_opens(release, tmp_path):
    unpack_all(release, tmp_path)
    outcomes = run(open_every_pickle, tmp_path)
    assert [(file, error) for file, error in outcomes if error] == []
    named = ("*.pkl", "experiment_state-*.json", "pickles/pickles/*")
    assert {file for file, _ in outcomes} >= {f for each in named for f in tmp_path.rglob(each)}


def open_every_learner(folders):
    assert "anyreduce_rllib" not in sys.modules
    learners = [Learner.from_checkpoint(str(folder)) for folder in folders]
    from tests.rllib.test_pickles import before_and_after_an_update

    for learner, folder in zip(learners, folders, strict=True):
        assert type(learner).__bases__ == learner.config.learner_class.__bases__
        weights = pickle.loads((folder / "rl_module/default_policy/module_state.pkl").read_bytes())
        optimizers = pickle.loads((folder / "state.pkl").read_bytes())["optimizer"]
        opened = learner_state(learner)
        assert opened["weights"] == {"default_policy": plain(weights)}
        assert opened["optimizer"] == {
            name: plain(optimizers[name]["state"]) for name in optimizers
        }
        if isinstance(learner.config, PPOConfig):
            assert before_and_after_an_update(learner)[1]["weights"] != opened["weights"]
    return len(learners)


@each_release
def test_every_learners_folder_opens_whole_and_trains_alone(release, tmp_path):
    unpack_all(release, tmp_path)
    folders = sorted(tmp_path.rglob("learner_group/learner"))
    assert run(open_every_learner, folders, host=ONE_GPU) == len(folders) > 1


def open_a_whole_learner(file):
    learner = pickle.loads(file.read_bytes())
    from tests.rllib.test_pickles import before_and_after_an_update

    return before_and_after_an_update(learner)


@each_release_with("replay.zip")
def test_a_pickled_learner(release, tmp_path):
    folder, expected = unpacked(release, "pickles", tmp_path)
    opened, updated = run(open_a_whole_learner, folder / "learner")
    assert opened == expected["learner"]
    assert updated["weights"] != opened["weights"]


def open_without_a_cluster(config_file, learner_folder):
    assert "anyreduce_rllib" not in sys.modules
    config = pickle.loads(config_file.read_bytes())
    ours = adapter().configure(PPOConfig()).learner_class
    learner = Learner.from_checkpoint(learner_folder)
    assert config.learner_class is ours
    assert type(learner).__mro__[1:] == ours.__mro__[1:]
    return options_of(config), options_of(learner.config), learner_state(learner)


@each_release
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


@each_release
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


@each_release
def test_an_interrupted_tune_experiment(release, tmp_path):
    folder, expected = unpacked(release, "experiment", tmp_path)
    error, metrics, iteration = run(finish, folder, env={"PYTHONIOENCODING": "utf-8"})
    assert (error, metrics["trial_id"]) == (None, expected["trial_id"])
    assert (metrics["training_iteration"], metrics["iterations_since_restore"]) == (2, 1)
    assert metrics["anyreduce"].items() >= expected["anyreduce"].items()
    assert iteration == 2


def save_again(stored, folder):
    from tests.rllib.test_stored_names import NAMES, ours_in

    algorithm = adapter().restore(stored, "cpu", num_learners=0)
    algorithm.save_to_path(str(folder))
    algorithm.stop()
    return ours_in(stored) - NAMES, ours_in(folder) - NAMES


@each_release
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_trials_checkpoint_loses_our_bytecode_when_saved_again(release, tmp_path, in_cluster):
    (stored,) = unpacked(release, "experiment", tmp_path)[0].glob("*/checkpoint_000000")
    before, after = in_cluster(save_again, stored, tmp_path / "again")
    assert (bool(before), after) == (True, set())


def resume_as_it_was(folder):
    algorithm = Algorithm.from_checkpoint(str(folder))
    buffer = algorithm.local_replay_buffer and buffer_state(algorithm)
    return algorithm.config.learner_config_dict["anyreduce"], buffer, *resume(algorithm)[:2]


@each_release_with("remote_learner.zip")
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_one_remote_learner(release, tmp_path, in_cluster):
    folder, expected = unpacked(release, "remote_learner", tmp_path)
    assert in_cluster(resume_as_it_was, folder)[2:] == ([expected], 2)


@each_release_with("replay.zip")
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_schedules_a_replay_buffer_and_max_restarts(release, tmp_path, in_cluster):
    folder, expected = unpacked(release, "replay", tmp_path)
    options, buffer, learners, iteration = in_cluster(resume_as_it_was, folder)
    assert (options["max_restarts"], iteration) == (3, 2)
    assert (buffer, learners) == (expected["buffer"], [expected["learner"]])


def resume_on_the_cpu(folders):
    restore = importlib.import_module("anyreduce_rllib").restore
    return [resume(restore(folder, "cpu", num_learners=0))[:2] for folder in folders]


@each_release_with("unedited.zip")
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_what_an_unedited_script_saved_on_two_gpus(release, tmp_path, in_cluster):
    folder, expected = unpacked(release, "unedited", tmp_path)
    folders = [folder / "algorithm", *folder.glob("experiment/*/checkpoint_*")]
    ((learner,), own_iteration), (_, trials_iteration) = in_cluster(resume_on_the_cpu, folders)
    assert learner["weights"] == expected["weights"]
    assert (own_iteration, trials_iteration) == (2, 2)
