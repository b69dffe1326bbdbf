"""Every way of starting the ranks gives one process's result."""

import os
import sys

import lightning as L
import pytest
import torch

import anyreduce
from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import QUIET, Classifier, Data, assert_matches_one_process, one_process
from tests.lightning.models import train as train_on_anything
from tests.support.machines import CPU, Host
from tests.support.processes import Job, caught, run, run_ranks


def train(strategy="anyreduce", **options):
    return train_on_anything(accelerator="cpu", strategy=strategy, **{"devices": 2} | options)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("spawn", marks=[pytest.mark.wine, pytest.mark.exhaustive]),
        pytest.param("fork", marks=pytest.mark.skipif(sys.platform != "linux", reason="no fork")),
    ],
)
def test_the_parent_of_spawned_ranks_gets_the_weights_and_the_plan(method):
    result = run(train, AnyReduceStrategy(start_method=method))
    assert result["plan"].backend == "shm"
    expected = one_process()["plain"]
    torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-10)
    assert result["metrics"] == pytest.approx(expected["metrics"], rel=0, abs=1e-10)


def large_result(fabric):
    return bytes(8 << 20)


def fork_twice():
    from anyreduce_lightning.fabric import AnyReduceStrategy as FabricStrategy

    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=FabricStrategy(start_method="fork"))
    strategy = AnyReduceStrategy(start_method="fork")
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **QUIET)
    trainer.fit(model := Classifier(0).double(), Data())
    return len(fabric.launch(large_result)), caught(trainer.fit, model, Data())


@pytest.mark.skipif(sys.platform != "linux", reason="no fork")
@pytest.mark.exhaustive
def test_a_large_result_arrives_and_a_second_fit_is_refused():
    size, refusal = run(fork_twice)
    assert size == 8 << 20
    assert "Make a new Trainer" in str(refusal)


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun asks for libuv")
def test_torchrun():
    with Job(train) as job:
        address = ["--master-addr=127.0.0.1", f"--master-port={job.port}"]
        job.start(launcher=["-m", "torch.distributed.run", "--nproc-per-node=2", *address])
        assert_matches_one_process(job.results(2))


def train_as_a_slurm_task(nodes):
    result = train(devices=2 // nodes, num_nodes=nodes)
    os.environ["RANK"] = os.environ["SLURM_PROCID"]  # Only now: it names the outcome's file.
    return result


@pytest.mark.parametrize(
    ("host", "nodes"),
    [(CPU, 2), pytest.param(Host(distributed=False), 1, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_slurm(host, nodes):
    with Job(train_as_a_slurm_task, nodes, host=host) as job:
        for rank in range(2):
            slurm = {"NTASKS": 2, "NNODES": nodes, "JOB_NAME": "test", "NODELIST": "localhost"}
            slurm["NTASKS_PER_NODE"] = 2 // nodes
            slurm |= {"PROCID": rank, "NODEID": rank * (nodes - 1), "LOCALID": rank * (2 - nodes)}
            variables = {f"SLURM_{name}": value for name, value in slurm.items()}
            job.start(env=variables | {"MASTER_PORT": job.port})
        assert_matches_one_process(job.results(2))


def train_in_groups_opened_beforehand():
    with anyreduce.init(device="cpu", backend="gloo"):
        ours, refusal = train(), caught(train, AnyReduceStrategy("shm"))
        other_reduction = caught(train, AnyReduceStrategy(reduction="sharded"))
        assert 'reduction="sharded" was asked for, but it uses cpu' in str(other_reduction)
    store = torch.distributed.FileStore("store", 2)
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    stock = train()
    torch.distributed.destroy_process_group()
    return ours, stock, train(), refusal


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_group_that_is_open_already_is_used():
    ranks = run_ranks(train_in_groups_opened_beforehand, 2, env={"GLOO_SOCKET_IFNAME": "lo"})
    ours, stock, afresh, refusals = zip(*ranks, strict=True)
    for results, backend in ((ours, "gloo"), (stock, "gloo"), (afresh, "shm")):
        assert_matches_one_process(results)
        assert results[0]["plan"].backend == backend
    assert "open already" in stock[0]["plan"].passed_over["nccl"]
    assert all('backend="shm" was asked for, but it uses gloo' in str(error) for error in refusals)


ENDS_EARLY = """import os, sys, lightning, anyreduce_lightning
if os.environ.get("LOCAL_RANK") == "1":
    sys.exit()
lightning.Fabric(accelerator="cpu", strategy="anyreduce", devices=2).launch()"""


def test_a_rank_of_lightnings_launcher_that_ends_early_is_missed_at_once():
    with Job() as job:
        (job.folder / "script.py").write_text(ENDS_EARLY)
        job.start("script.py", preload="lightning")
        job.wait()
        assert "Lost rank 1: it ended, with no error" in job.output()
