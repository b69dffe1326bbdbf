"""What a release stored opens whole. RLlib's checkpoints are in test_rllib.py."""

import json
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

import anyreduce
from anyreduce_lightning import AnyReduceStrategy
from tests.released.stored import each_release, each_release_with, json_keys, plain, unpacked
from tests.support.processes import run, run_command


@pytest.fixture
def load(release, tmp_path):
    folder, _ = unpacked(release, "pickles", tmp_path)
    return lambda name: pickle.loads((folder / name).read_bytes())


@each_release
def test_a_plan(release, tmp_path):
    folder, expected = unpacked(release, "pickles", tmp_path)
    plan = pickle.loads((folder / "plan").read_bytes())
    assert type(plan) is anyreduce.Plan
    assert (plan.backend, plan.reduction) == ("shm", "sharded")
    assert plan.passed_over == {"nccl": "torch was built without NCCL"}
    for rank, facts in zip(plan.ranks, expected["ranks"], strict=True):
        assert plain({name: getattr(rank, name) for name in facts}) == facts
    # These would fail on a field that was added with no default.
    assert "rank 1: cuda:1 on desk" in str(plan)
    assert {plan} == {pickle.loads(pickle.dumps(plan))}


@each_release
def test_ray_trains_config(load):
    from anyreduce_rllib.train import AnyReduceConfig

    config = load("train_config")
    assert type(config) is AnyReduceConfig
    assert vars(config) == vars(AnyReduceConfig("gloo", "cpu", timeout=77))


@each_release
def test_errors(load):
    names = ["AnyReduceError", "BackendError", "CollectiveError", "OptionError", "PlacementError"]
    expected = [(getattr(anyreduce, name), f"a {name}") for name in names]
    assert [(type(error), str(error)) for error in load("errors")] == expected
    error = load("import_error")
    assert isinstance(error, anyreduce.AnyReduceError)
    assert isinstance(error, ImportError)
    assert "needs the extra anyreduce[rllib]" in str(error)


@each_release_with("replay.zip")
def test_functions_a_group_of_one_and_its_wrapper(load):
    assert load("functions") == (anyreduce.init, anyreduce.launch)
    with load("group") as group:
        assert group.all_gather(torch.ones(2)).tolist() == [[1, 1]]
        (wrapped := load("wrapped"))(torch.ones(2)).sum().backward()
    assert wrapped.module.weight.grad.tolist() == [[1, 1]]


class Resumed(BoringModel):
    def on_train_start(self):
        self.opened = {"step": self.global_step, "weights": plain(self.state_dict())}


def resume(path):
    strategy = AnyReduceStrategy()
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_epochs=2, barebones=True)
    trainer.fit(model := Resumed(), ckpt_path=path)
    return model.opened, trainer.global_step


@each_release
def test_a_lightning_checkpoint_from_two_gpus_resumes_on_the_cpu(release, tmp_path):
    folder, expected = unpacked(release, "lightning", tmp_path)
    opened, step = run(resume, folder / "last.ckpt")
    assert opened == expected
    assert step == expected["step"] + len(BoringModel().train_dataloader())


@each_release
def test_doctors_report_replays_with_every_key(release):
    saved = json.loads((release / "doctor.json").read_text())
    done = run_command("doctor", "--json", "--replay", release / "doctor.json")
    replayed = json.loads(done.stdout)
    assert json_keys(saved) - json_keys(replayed) == set()
    assert only(saved["findings"], replayed["findings"]) == saved["findings"]
    assert (done.code, replayed["diagnosis"]["auto"]) == (0, saved["diagnosis"]["auto"])


def only(old, new):
    """`new`, without the keys that were added since `old`."""
    if isinstance(old, dict):
        return {name: only(old[name], new[name]) for name in old}
    if isinstance(old, list):
        return [only(*pair) for pair in zip(old, new, strict=True)]
    return new
