"""A program that was written against a release keeps working."""

import inspect

import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig

import anyreduce
import anyreduce_rllib
from tests.released import api
from tests.released.stored import each_release


@each_release
def test_no_public_name_argument_or_flag_is_gone(release):
    lines = (release / "api.txt").read_text().splitlines()
    assert {line: breach for line in lines if (breach := api.breach(line))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "anyreduce.gone",
        "anyreduce.Group.gone",
        "anyreduce.Plan.ranks.gone",
        "anyreduce_rllib.gone.name",
        "anyreduce.OptionError < ValueError",
        "anyreduce.init(gone='auto')",
        "$ gone --help",
        "$ doctor --gone",
        "%ANYREDUCE_GONE",
    ],
)
def test_what_is_gone_is_noticed(line):
    assert api.breach(line)


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, False),
        (lambda a=0, b=1, c=2, new=3, **rest: 0, False),
        (lambda a, *, c=2, **rest: 0, True),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, True),
        (lambda a, *, b=1, c=2, **rest: 0, True),
        (lambda a, /, b=1, *, c=2, **rest: 0, True),
        (lambda a, b=0, *, c=2, **rest: 0, True),
        (lambda a, b=1, *, c=2, new, **rest: 0, True),
        (lambda a, b=1, *, c=2: 0, True),
    ],
)
def test_a_signature_may_only_grow(now, breaks):
    released = inspect.signature(lambda a, b=1, *, c=2, **rest: 0)
    assert bool(api.incompatibility(released, inspect.signature(now))) == breaks


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("backend", "auto none nccl shm gloo"),
        ("reduction", "auto cpu first_gpu sharded hierarchical"),
        ("device", "auto gpu cpu cuda cuda:1 mps xpu xpu:1"),
    ],
)
def test_no_value_of_an_option_is_gone(option, values):
    for value in values.split():
        config = anyreduce_rllib.configure(PPOConfig(), **{option: value})
        assert config.learner_config_dict["anyreduce"][option] == value


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "product"])
def test_no_operation_is_gone(op):
    with anyreduce.init(device="cpu") as group:
        assert group.all_reduce(torch.tensor(3.0), op).item() == 3
