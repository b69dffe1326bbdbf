"""A Trainer's features on three GPUs, each proved against stock Lightning on one."""

import functools

import pytest
import torch

import anyreduce
from tests.lightning.scenarios import EVERYWHERE, WITH_TORCH_DISTRIBUTED, refusals, run_all
from tests.support.machines import Host
from tests.support.processes import run, run_ranks

WITH = Host(3, nccl="absent", gloo="no-transport", cards="unlike")
WITHOUT = Host(3, distributed=False)
TOLERANCES = EVERYWHERE | WITH_TORCH_DISTRIBUTED

pytestmark = [pytest.mark.old_releases, pytest.mark.xdist_group("trainer")]


@functools.cache
def one_process():
    return run(run_all, 1, host=Host(1))


@functools.cache
def three_ranks(host):
    return run_ranks(run_all, 3, 3, host=host)


@pytest.mark.parametrize(
    ("host", "scenario"),
    [(WITH, scenario) for scenario in TOLERANCES]
    + [(WITHOUT, scenario) for scenario in EVERYWHERE],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_three_ranks_match_one_process(host, scenario):
    first, *others = (results[scenario] for results in three_ranks(host))
    torch.testing.assert_close(first, one_process()[scenario], rtol=0, atol=TOLERANCES[scenario])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_unused_parameters_name_the_option_that_allows_them():
    for results in three_ranks(WITH):
        assert "AnyReduceStrategy(find_unused_parameters=True)" in str(results[refusals][0])


def test_what_needs_torch_distributed_is_refused_without_it():
    for results in three_ranks(WITHOUT):
        names = ["sync_batchnorm=True", "SyncBatchNorm", "ddp_comm_hook"]
        for error, name in zip(results[refusals], names, strict=True):
            assert isinstance(error, anyreduce.BackendError)
            assert f"{name} needs torch.distributed" in str(error)
