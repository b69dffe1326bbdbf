"""Fabric under the strategy, proved against stock Fabric in one process."""

import functools
import sys
import time
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

from anyreduce_lightning.fabric import AnyReduceStrategy
from tests.lightning.models import GLOBAL_BATCH, samples
from tests.support.machines import CPU, ONE_GPU, Host, weights
from tests.support.processes import run, run_ranks, run_script

pytestmark = pytest.mark.xdist_group("fabric")


def loop(fabric, download_seconds=0.0):
    with fabric.rank_zero_first():
        downloads = not Path("data").exists()
        time.sleep(download_seconds if downloads else 0)
        Path("data").touch()
    assert downloads == (fabric.global_rank == 0)

    torch.manual_seed(fabric.global_rank)
    net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.3, momentum=0.9))
    loader = fabric.setup_dataloaders(DataLoader(samples(), GLOBAL_BATCH // fabric.world_size))
    for step, (x, y) in enumerate(loader):
        with fabric.no_backward_sync(model, enabled=(accumulating := step % 2 == 0)):
            logits = model(x)
            spread = fabric.all_gather(logits, sync_grads=True).var()
            fabric.backward(nn.functional.cross_entropy(logits, y) + spread)
        gradients = fabric.all_gather(net[0].bias.grad).view(fabric.world_size, -1)
        assert torch.equal(gradients[0], gradients[-1]) != (accumulating and fabric.world_size > 1)
        if not accumulating:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()

    fabric.save("saved.ckpt", {"model": model})
    assert torch.load("saved.ckpt", "cpu")["model"].keys() == net.state_dict().keys()
    trained = weights(net)
    nn.init.zeros_(net[0].weight)
    fabric.load("saved.ckpt", {"model": model})
    assert torch.equal(weights(net), trained)
    fabric.barrier()
    assert fabric.broadcast({"from": fabric.global_rank}, fabric.world_size - 1) == {
        "from": fabric.world_size - 1
    }
    reduced = {
        op: fabric.all_reduce([getattr(x, op)()], reduce_op=op)[0].cpu()
        for op in ("mean", "sum", "min", "max")
    }
    return {"weights": trained, **reduced}


def launched(download_seconds=0.0, **options):
    fabric = L.Fabric(**options)
    results = fabric.launch(loop, download_seconds)
    return results, getattr(fabric.strategy, "plan", None)


@functools.cache
def one_process():
    return run(launched, accelerator="cpu", devices=1)[0]


def assert_matches_one_process(outcomes, backend):
    for results, plan in outcomes:
        torch.testing.assert_close(results, one_process(), rtol=0, atol=1e-10)
        assert plan.backend == backend


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(
            Host(3, nccl="absent", gloo="no-transport", cards="unlike"),
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(Host(3, distributed=False), marks=pytest.mark.old_releases),
    ],
    ids=str,
)
def test_three_gpus(host):
    outcomes = run_script(launched, 3, 0.5, devices=3, strategy="anyreduce", host=host)
    assert_matches_one_process(outcomes, "shm")


def test_over_nccl_rank_zero_first_needs_no_gloo():
    host = Host(2, nccl="working", gloo="no-transport")
    outcomes = run_ranks(launched, 2, 0.5, devices=2, strategy="anyreduce", host=host)
    assert_matches_one_process(outcomes, "nccl")


def download_for_longer_than_the_timeout(backend):
    fabric = L.Fabric(accelerator="cpu", strategy=AnyReduceStrategy(backend, timeout=30), devices=2)
    return fabric.launch(loop, 31), fabric.strategy.plan


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_rank_zero_first_outlasts_the_timeout(backend):
    outcomes = run_script(download_for_longer_than_the_timeout, 2, backend, host=CPU)
    assert_matches_one_process(outcomes, backend)


@pytest.mark.exhaustive
def test_spawned_ranks_return_the_result_and_the_plan():
    strategy = AnyReduceStrategy(start_method="spawn")
    outcome = run(launched, accelerator="cpu", devices=2, strategy=strategy)
    assert_matches_one_process([outcome], "shm")


def never_launched():
    sys.modules["mpi4py"] = None  # Where it is installed, Lightning starts MPI, which listens.
    fabric = L.Fabric(strategy="anyreduce")
    results = loop(fabric)
    assert (fabric.device.type, fabric.strategy.launcher) == ("cuda", None)
    assert type(fabric.setup_dataloaders(DataLoader(samples())).sampler) is SequentialSampler
    assert not psutil.Process().net_connections()
    return results, fabric.strategy.plan


@pytest.mark.gpu
@pytest.mark.old_releases
def test_one_gpu_needs_no_launch_and_no_torch_distributed():
    assert_matches_one_process([run(never_launched, host=ONE_GPU)], "none")


def train_a_compiled_model():
    fabric = L.Fabric(accelerator="cpu", strategy="anyreduce", devices=2)
    fabric.launch()
    net, found = nn.Linear(1, 1, bias=False), []
    model = fabric.setup(torch.compile(net, backend="eager"))
    for step in range(3):
        net.zero_grad()
        fabric.backward(model(torch.tensor([[float(step + fabric.global_rank)]])).sum())
        found.append(net.weight.grad.item())
    return found


def test_a_compiled_model_trains():
    assert run_ranks(train_a_compiled_model, 2) == [[0.5, 1.5, 2.5]] * 2
