import pickle
from datetime import timedelta

import pytest
import torch

import anyreduce
from anyreduce._devices.placement import parse_device
from anyreduce._options import Options


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" cuda:0 ", "cuda:0"),
        ("CUDA", "cuda"),
        ("gpu:1", "cuda:1"),
        (1, "cuda:1"),
        ("2", "cuda:2"),
        (torch.device("cuda", 3), "cuda:3"),
        (torch.device("cpu"), "cpu"),
        ("mps:0", "mps"),
    ],
)
def test_devices_mean_what_they_obviously_mean(typed, meant):
    assert parse_device(typed) == meant


@pytest.mark.parametrize("typed", ["cuda:-1", "cuda:", "cuda:0,1", "0 1", "", -1, True, 0.5, None])
def test_what_is_not_a_device(typed):
    with pytest.raises(anyreduce.OptionError, match="is not a device"):
        parse_device(typed)


def test_options_are_normalized():
    assert Options.parse(" NCCL", "Auto", timedelta(minutes=2)) == Options("nccl", "auto", 120)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "glo"}, "backend='glo' is unknown. Did you mean 'gloo'"),
        ({"backend": None}, "backend=None is unknown"),
        ({"reduction": "tree"}, "Use one of 'auto', 'cpu'"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": float("nan")}, "positive number of seconds"),
        ({"timeout": "60"}, "positive number of seconds"),
        ({"bakend": "shm"}, "no option 'bakend'. Did you mean 'backend'"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(anyreduce.OptionError, match=words):
        anyreduce.init(**options)


def test_the_environment_replaces_auto_only(monkeypatch):
    monkeypatch.setenv("ANYREDUCE_BACKEND", "Gloo ")
    assert Options("auto").with_environment().backend == "gloo"
    assert Options("shm").with_environment().backend == "shm"
    monkeypatch.setenv("ANYREDUCE_BACKEND", "mpi")
    with pytest.raises(anyreduce.OptionError, match="ANYREDUCE_BACKEND='mpi'"):
        anyreduce.init()


def test_the_environments_reduction_never_overrules_the_program():
    variables = {"ANYREDUCE_REDUCTION": " Sharded"}
    asked = Options(), Options("shm"), Options("shm", "cpu"), Options("nccl"), Options("gloo")
    found = [each.with_environment(variables).reduction for each in asked]
    assert found == ["sharded", "sharded", "cpu", "auto", "auto"]
    with pytest.raises(anyreduce.OptionError, match="ANYREDUCE_REDUCTION='shard' is unknown"):
        Options().with_environment({"ANYREDUCE_REDUCTION": "shard"})


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("WORLD_SIZE=2", "RANK is not set"),
        ("RANK=1", "WORLD_SIZE is not set"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 does not fit WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE=two is not a whole number"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR= MASTER_PORT=1", "MASTER_ADDR is not set"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=70000", "is not a port"),
    ],
)
def test_a_broken_launch_never_becomes_a_group_of_one(monkeypatch, variables, words):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    with pytest.raises(anyreduce.OptionError, match=words):
        anyreduce.init()


@pytest.mark.parametrize("name", [name for name in anyreduce.__all__ if name.endswith("Error")])
def test_errors_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(anyreduce, name)("why")))
    assert (type(error).__name__, str(error)) == (name, "why")
    assert isinstance(error, anyreduce.AnyReduceError)
    assert isinstance(error, RuntimeError)
