"""init_process_group("anyreduce"), against one process."""

import importlib.metadata
import json
import os

import pytest
import torch
import torch.distributed as dist

from anyreduce._versions import TORCH
from tests.core.intercept.scripts import regression
from tests.core.intercept.test_serving import (
    SCRIPTS,
    TORCHRUN,
    WINDOWS_PC,
    assert_as_one_process,
    train,
)
from tests.support.machines import CPU, weights
from tests.support.processes import caught, run_ranks

NAMED = json.dumps({"backend": "anyreduce"})


@pytest.mark.skipif(not TORCH.is_at_least("2.14"), reason="older torch reads no entry points")
def test_a_script_names_our_backend_with_no_import():
    launcher = TORCHRUN.split()[1:]
    ranks, output = train(*launcher, SCRIPTS / "plain_ddp.py", NAMED, host=CPU, under=())
    assert_as_one_process(ranks, devices=("cpu", "cpu"))
    assert [rank["backend"] for rank in ranks] == ["anyreduce"] * 2
    assert output.count('init_process_group("anyreduce") is served by shm') == 1


def load_as_newer_torch_does():
    group = "torch.distributed.backends"
    importlib.metadata.entry_points(group=group)["anyreduce"].load()()
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    return rank


def train_twice():
    rank, found = load_as_newer_torch_does(), []
    for options in {}, {"device_id": torch.device("cuda", rank)}:
        dist.init_process_group("anyreduce", **options)
        model = torch.nn.parallel.DistributedDataParallel(regression.make_model(rank).cuda())
        regression.train(model, regression.samples()[rank::2].cuda())
        dist.all_reduce(total := torch.tensor(rank + 1), group=dist.new_group([0, 1]))
        found.append({"weights": weights(model), "device": str(model.device), "sum": int(total)})
        dist.barrier()
        dist.destroy_process_group()
    return found


def test_it_carries_ddp_and_subgroups_on_gpus():
    for ranks in zip(*run_ranks(train_twice, 2, host=WINDOWS_PC), strict=True):
        assert_as_one_process(ranks)
        assert [rank["sum"] for rank in ranks] == [3, 3]


def open_the_group():
    load_as_newer_torch_does()
    return str(caught(dist.init_process_group, "anyreduce"))


def test_it_is_never_nccl():
    for error in run_ranks(open_the_group, 2, host=WINDOWS_PC, env={"ANYREDUCE_BACKEND": "nccl"}):
        assert 'backend="nccl" was asked for' in error
