"""A save is whole or has not happened, and a checkpoint that is not whole is refused."""

import errno
import itertools
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

import anyreduce
from anyreduce_rllib import configure, restore
from tests.rllib.algorithms import with_two_agents
from tests.rllib.runs import running, small_ppo
from tests.rllib.twins import observe
from tests.support.machines import CPU
from tests.support.processes import caught

pytestmark = [pytest.mark.parametrize("host", [CPU], ids=str), pytest.mark.old_releases]

FILTER = "env_runner/env_to_module_connector/MeanStdFilter"
OWN_FILES = ("notes.txt", "learner_group/learner/rl_module/notes.txt", "best/algorithm_state.pkl")


def with_a_filter(**learners):
    config = small_ppo(**learners).training(train_batch_size_per_learner=32, num_epochs=1)
    return configure(config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter()))


def files_in(folder):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}


class Failing(fs.FSSpecHandler):
    """The local disk, on which a change fails. Once `is_lasting`, so do all later ones."""

    def __init__(self, at, error, is_lasting):
        super().__init__(LocalFileSystem())
        self.left, self.error, self.is_lasting = at, error, is_lasting

    def change(self):
        self.left -= 1
        if self.left == -1 or (self.left < 0 and self.is_lasting):
            raise self.error

    def open_output_stream(self, path, metadata):
        self.change()
        stream = super().open_output_stream(path, metadata)
        self.change()  # The file has been emptied.
        return stream

    def move(self, source, target):
        self.change()
        assert os.path.isfile(source), "Windows cannot replace a folder"
        os.replace(source, target)

    def delete_file(self, path):
        self.change()
        super().delete_file(path)

    def delete_dir(self, path):
        self.change()
        super().delete_dir(path)


def save_with_each_failure(error, is_lasting):
    """Return which checkpoint opens after a failure at each change to the disk."""
    outcomes = []
    with (
        running(with_a_filter().build_algo()) as writer,
        running(writer.config.build_algo()) as reader,
    ):
        writer.train()
        for name in OWN_FILES:
            Path("earlier", name).parent.mkdir(parents=True, exist_ok=True)
            Path("earlier", name).write_text("mine")
        writer.save_to_path("earlier")
        states = {1: observe(writer)}
        writer.train()
        states[2], whole = observe(writer), files_in("earlier").keys()
        for at in itertools.count():
            folder = os.path.abspath(shutil.copytree("earlier", str(at)))
            disk = Failing(at, error, is_lasting)
            try:
                writer.save_to_path(folder, filesystem=fs.PyFileSystem(disk))
            except type(error):
                assert is_lasting or files_in(folder).keys() == whole
            else:
                assert disk.left >= 0
                return outcomes
            if at % 10 == 9:
                with running(
                    (restore if at % 20 == 9 else Algorithm.from_checkpoint)(folder)
                ) as new:
                    np.testing.assert_equal(observe(new), states[new.iteration])
            reader.restore_from_path(folder)
            np.testing.assert_equal(observe(reader), states[reader.iteration])
            assert all(Path(folder, name).read_text() == "mine" for name in OWN_FILES)
            outcomes.append(reader.iteration)
            assert files_in(writer.save_to_path(folder)).keys() == whole


@pytest.mark.parametrize(
    ("error", "is_lasting"),
    [
        pytest.param(KeyboardInterrupt(), False, id="Ctrl-C"),
        pytest.param(OSError(errno.ENOSPC, "No space left on device"), False, id="full disk"),
        pytest.param(SystemExit(), True, id="killed"),  # It changes nothing more.
    ],
)
def test_after_a_failure_at_any_point_the_earlier_or_the_later_opens(error, is_lasting, in_cluster):
    outcomes = in_cluster(save_with_each_failure, error, is_lasting)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(1), outcomes.count(2)) > 20


def save_to_each_kind_of_path():
    home = mock.patch.dict(os.environ, HOME=os.getcwd(), USERPROFILE=os.getcwd())
    paths = ["relative", Path("a b", "é#%20"), "~/home", Path("uri").absolute().as_uri()]
    with running(with_a_filter(num_learners=1).build_algo()) as algorithm, home:
        algorithm.train()
        saved = observe(algorithm)
        returned = [algorithm.save_to_path(path) for path in paths]
        algorithm.save("by tune's method")
        algorithm.learner_group.save_to_path("learners")
        for path in paths:
            algorithm.train()
            algorithm.restore_from_path(path)
            np.testing.assert_equal(observe(algorithm), saved)
        algorithm.restore("by tune's method")
        algorithm.learner_group.restore_from_path("learners")
    module = RLModule.from_checkpoint("relative/learner_group/learner/rl_module/default_policy")
    np.testing.assert_equal(module.get_state(), saved["weights"]["default_policy"])
    return [Path(each).relative_to(Path.cwd()).as_posix() for each in returned]


def test_paths_as_users_type_them(in_cluster):
    assert in_cluster(save_to_each_kind_of_path) == ["relative", "a b/é#%20", "home", "uri"]


def open_without_each_part():
    errors = {}
    with running(with_a_filter().evaluation(evaluation_interval=9).build_algo()) as algorithm:
        algorithm.train()
        whole = Path(algorithm.save_to_path("whole"))
        algorithm.train()
        later = observe(algorithm)
        parts = [each for each in whole.rglob("*") if each.is_dir() or "state" in each.name]
        for number, (part, cut) in enumerate(itertools.product(parts, (False, True))):
            name = part.relative_to(whole).as_posix()
            damaged = shutil.copytree(whole, Path(str(number))) / name
            if cut and part.is_file():
                damaged.write_bytes(part.read_bytes()[:-9].rstrip(pickle.STOP))
            else:
                shutil.rmtree(damaged) if part.is_dir() else damaged.unlink()
            errors[name, cut] = caught(algorithm.restore_from_path, str(number))
            np.testing.assert_equal(observe(algorithm), later)
        (whole / "rllib_checkpoint.json").write_text(
            '{"checkpoint_version": "2.1"}'
        )  # As from stock, with no list of files.
        for name in ("learner_group/learner/rl_module/default_policy", FILTER):
            shutil.move(whole / name, "aside")
            errors[name, "unlisted"] = caught(algorithm.restore_from_path, whole)
            shutil.move("aside", whole / name)
    shutil.rmtree(whole / "learner_group" / "learner")
    errors["learner_group/learner", "restore()"] = caught(restore, whole)
    errors["learner_group/learner", "from_checkpoint()"] = caught(Algorithm.from_checkpoint, whole)
    (whole / "class_and_ctor_args.pkl").write_bytes(b"")
    return errors | {("class_and_ctor_args.pkl", "restore()"): caught(restore, whole)}


def test_an_incomplete_checkpoint_is_refused_by_name_and_changes_nothing(in_cluster):
    errors = in_cluster(open_without_each_part)
    assert (FILTER, False) in errors
    for (name, _), error in errors.items():
        assert isinstance(error, anyreduce.OptionError), name
        assert f"is incomplete. Missing or cut short: {name}" in str(error)


def save_while_modules_come_and_go():
    with running(configure(with_two_agents(small_ppo())).build_algo()) as algorithm:
        algorithm.save_to_path("before")
        algorithm.add_module("late", RLModuleSpec.from_module(algorithm.get_module("second")))
        algorithm.restore_from_path("before")  # It is whole, though it lacks that module.
        modules = Path(algorithm.save_to_path("saved"), "learner_group", "learner", "rl_module")
        shutil.rmtree(modules / "late")
        error = caught(algorithm.restore_from_path, "saved")
        algorithm.save_to_path("saved")
        algorithm.remove_module("late")
        algorithm.save_to_path("saved")
    return str(error), sorted(each.name for each in modules.iterdir() if each.is_dir())


def test_modules_that_come_and_go(in_cluster):
    error, folders = in_cluster(save_while_modules_come_and_go)
    assert "rl_module/late" in error
    assert folders == ["default_policy", "second"]


class SavesItsOwnWay(PPO):
    def save_to_path(self, path):
        super().save_to_path(path / "inside")
        (path / "extra.txt").write_text(str(self.iteration))
        return path


def save_through_overrides():
    with running(SavesItsOwnWay(with_a_filter())) as algorithm:
        for _ in range(2):
            algorithm.train()
            path = algorithm.save_to_path(Path("saved"))
        return path.relative_to(Path.cwd()), (path / "extra.txt").read_text(), os.listdir(path)


def test_an_override_gets_a_path_like_the_one_given(in_cluster):
    path, extra, names = in_cluster(save_through_overrides)
    assert (path, extra, sorted(names)) == (Path("saved"), "2", ["extra.txt", "inside"])
