"""Training under the strategy, proved against stock Lightning in one process."""

import os
import sys

import lightning as L
import pytest
import torch

from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import ManualClassifier, assert_matches_one_process, train
from tests.support.machines import ADAPTER_HOSTS, CPU, ONE_GPU, Host, expected_gpus
from tests.support.processes import Job, run, run_ranks, run_script


@pytest.mark.gpu
@pytest.mark.old_releases
def test_one_gpu_needs_no_torch_distributed():
    result = run(train, strategy="anyreduce", host=ONE_GPU)
    assert result["seen_on"] == {"GPU 0"}
    assert result["plan"].backend == "none"
    assert_matches_one_process([result])


@pytest.mark.parametrize(("host", "backend", "against_nccl"), ADAPTER_HOSTS, ids=str)
def test_two_gpus(host, backend, against_nccl):
    start = run_script if host.mask else run_ranks  # Lightning's own launcher must hand a mask on.
    results = start(train, 2, devices=2, strategy="anyreduce", host=host)
    plan, gpus = results[0]["plan"], expected_gpus(host)
    assert [result["seen_on"] for result in results] == [{f"GPU {gpu}"} for gpu in gpus]
    assert [rank.physical_gpu for rank in plan.ranks] == gpus
    assert plan.backend == backend
    assert against_nccl in plan.passed_over["nccl"] if against_nccl else not plan.passed_over
    assert_matches_one_process(results)


COUNTED = ("syncs", "host_to_device", "device_to_host")


class CountsSteps(L.Callback):
    def __init__(self):
        self.totals = []

    def on_fit_start(self, trainer, module):
        torch.cuda.synchronize(module.device)  # Stock does not wait for the stream of DDP's start.

    def on_train_batch_end(self, trainer, *_):
        import simgpu

        self.totals.append(simgpu.counters()[trainer.global_rank])


def cost_of_a_step(strategy):
    train(devices=2, strategy=strategy, callbacks=[counter := CountsSteps()])
    *_, before, after = counter.totals
    return {name: after[name] - before[name] for name in COUNTED}


def test_over_nccl_a_step_copies_and_waits_as_often_as_stock():
    host = Host(2, nccl="working", gloo="crashes-on-gpu")  # Simulated: real GPUs have no counters.
    ours, stock = (run_ranks(cost_of_a_step, 2, name, host=host) for name in ("anyreduce", "ddp"))
    # Both read one flag for SIGTERM. Stock does so with item(), which simgpu counts as no copy.
    assert ours == [cost | {"device_to_host": cost["device_to_host"] + 1} for cost in stock]


def test_two_gpus_over_a_gloo_that_crashes_on_gpu_tensors():
    host = Host(2, nccl="absent", gloo="crashes-on-gpu")
    results = run_ranks(train, 2, devices=2, strategy=AnyReduceStrategy("gloo"), host=host)
    assert [result["seen_on"] for result in results] == [{"GPU 0"}, {"GPU 1"}]
    assert results[0]["plan"].backend == "gloo"
    assert_matches_one_process(results)


def train_twice():
    options = {"accelerator": "cpu", "devices": 3, "strategy": "anyreduce"}
    return (
        train(**options, accumulate_grad_batches=2, gradient_clip_val=0.1),
        train(ManualClassifier, **options),
    )


@pytest.mark.parametrize("host", [CPU, Host(distributed=False)], ids=str)
def test_accumulation_and_manual_optimization_on_three_ranks(host):
    accumulating, manual = zip(*run_ranks(train_twice, 3, host=host), strict=True)
    assert_matches_one_process(accumulating, "accumulating")
    assert_matches_one_process(manual)


@pytest.mark.wine
def test_where_gloo_is_dead_stock_fails_and_ours_trains():
    options = {"accelerator": "cpu", "devices": 2, "host": Host(gloo="no-transport")}
    with Job(train, strategy="ddp", env={"USE_LIBUV": 0}, **options) as stock:
        stock.start_ranks(2)
        stock.wait()
        assert "unsupported gloo device" in stock.output()
    assert_matches_one_process(run_script(train, 2, strategy="anyreduce", **options))


class DrawsInItsWorker(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(1)


class Echoes(L.LightningModule):
    def predict_step(self, batch):
        return batch.item()


def leave_the_session(worker):
    os.setsid()


def draws_by_strategy():
    draws = {}
    for strategy in ("auto", "anyreduce"):
        for given in (None, leave_the_session):
            loader = torch.utils.data.DataLoader(
                DrawsInItsWorker(), num_workers=1, worker_init_fn=given
            )
            for seeds_workers in (False, True):
                L.seed_everything(0, workers=seeds_workers)
                trainer = L.Trainer(accelerator="cpu", strategy=strategy, logger=False)
                draws.setdefault(strategy, []).append(trainer.predict(Echoes(), loader))
    return draws


@pytest.mark.skipif(sys.platform == "win32", reason="has no sessions")
@pytest.mark.exhaustive
def test_workers_are_started_and_seeded_as_in_stock():
    draws = run(draws_by_strategy)
    assert draws["anyreduce"] == draws["auto"]
    assert draws["auto"][0] != draws["auto"][1]
