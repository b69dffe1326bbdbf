"""Strategies that a release pickled still open, as in a saved Fabric module or a callback."""

import pickle
from pathlib import Path

import pytest
import torch

import anyreduce_lightning
from anyreduce_lightning import fabric


# Each file is a list: a Trainer's strategy under "popen" and under "spawn", Fabric's under "fork",
# any sharded ones, and Linear(2, 1) from Fabric's setup().
@pytest.mark.exhaustive
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_strategies_and_a_fabric_module_that_a_release_pickled(release):
    stored = pickle.loads(Path(__file__).with_name(f"strategies-{release}.pickle").read_bytes())
    for popen, spawn, forked, *_, module in (stored, pickle.loads(pickle.dumps(stored))):
        assert type(popen) is type(spawn) is anyreduce_lightning.AnyReduceStrategy
        assert (popen._options.backend, spawn.launcher._method) == ("shm", "spawn")
        assert type(forked) is fabric.AnyReduceStrategy
        assert module(torch.ones(2)).allclose(module.weight.sum(1) + module.bias)
