"""What the strategy does and refuses before any training."""

import os
import re

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, SequentialSampler, TensorDataset

import anyreduce
from anyreduce_lightning import AnyReduceStrategy, fabric
from tests.lightning.models import QUIET, Classifier, Data, samples
from tests.support.machines import ONE_GPU, Host
from tests.support.processes import Job, caught, run


def fit_on_one_device():
    trainer = L.Trainer(accelerator="cpu", devices=1, strategy="anyreduce", max_epochs=1, **QUIET)
    model = Classifier(0)
    loader = DataLoader(TensorDataset(torch.ones(4, 5), torch.ones(4).long()))
    trainer.fit(model, loader)
    assert trainer.strategy.launcher is None
    assert trainer.model is model
    assert type(trainer.train_dataloader.sampler) is SequentialSampler
    assert (trainer.global_rank, trainer.world_size) == (0, 1)
    assert not torch.distributed.is_initialized()
    assert not psutil.Process().net_connections()
    assert not psutil.Process().children()


@pytest.mark.old_releases
def test_one_device_is_a_plain_run_and_logs_its_plan_once():
    torchrun = {"TORCHELASTIC_RUN_ID": "x", "RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2}
    with Job(fit_on_one_device, env=torchrun) as job:
        job.start()
        job.wait()
        job.result(1)
        assert job.output().count("anyreduce: 1 rank, backend none") == 1
        assert "started 2 ranks, but one device was asked for" in job.output()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "ncl"}, "Did you mean 'nccl'"),
        ({"find_unused_params": True}, "Did you mean 'find_unused_parameters'"),
        ({"process_group_backend": "gloo"}, "Use backend='gloo'"),
        ({"timeout": -1}, "positive number of seconds"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(anyreduce.OptionError, match=words):
        AnyReduceStrategy(**options)


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU-only torch")
def test_a_gpu_on_a_cpu_only_torch_is_explained_only_to_those_who_opted_in():
    with pytest.raises(anyreduce.PlacementError, match=r'accelerator="cuda".*CPU-only build'):
        L.Trainer(accelerator="cuda", strategy="anyreduce")
    with pytest.raises(MisconfigurationException):
        L.Trainer(accelerator="cuda")


def impossible_requests():
    errors = [caught(L.Trainer, strategy="anyreduce", devices=d) for d in ([3], "0,3", 4)]
    os.environ["CUDA_VISIBLE_DEVICES"] = '"0,1"'
    return [*errors, caught(L.Trainer, strategy="anyreduce")]


@pytest.mark.old_releases
def test_devices_that_are_not_there():
    errors = run(impossible_requests, host=Host(4, mask="0,2,3"))
    assert all(isinstance(error, anyreduce.PlacementError) for error in errors)
    assert "physical GPU 3 is cuda:2 here" in str(errors[0])
    assert "physical GPU 3 is cuda:2 here" in str(errors[1])
    assert "sees 3 GPUs under CUDA_VISIBLE_DEVICES=0,2,3" in str(errors[2])
    assert "the quotes are part of its value" in str(errors[3])


def fit(backend):
    trainer = L.Trainer(devices=2, strategy=AnyReduceStrategy(backend), **QUIET)
    assert "no plan yet" in str(caught(lambda: trainer.strategy.plan))
    trainer.fit(Classifier(0), datamodule=Data())


def test_a_named_backend_that_is_missing():
    with Job(fit, "NCCL", host=Host(2, nccl="absent")) as job:
        job.start()
        job.wait()
        with pytest.raises(anyreduce.BackendError, match="built without NCCL"):
            job.result()


def tune_on_one_device():
    model, data = Tunable(), Data()
    trainer = L.Trainer(strategy=AnyReduceStrategy(), max_epochs=9, **QUIET)
    tuner = L.pytorch.tuner.Tuner(trainer)
    size = tuner.scale_batch_size(model, max_trials=2, init_val=2)
    rates = tuner.lr_find(model, num_training=12, early_stop_threshold=None).results["lr"]
    trainer.validate(model, data, verbose=False)  # It calls all_gather().
    return size, len(rates), trainer.strategy.plan.ranks[0].device


class Tunable(Classifier):
    def __init__(self):
        super().__init__(0)
        self.double()
        self.batch_size, self.lr = 1, 0.1

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=self.batch_size)

    def val_dataloader(self):
        return []


@pytest.mark.gpu
@pytest.mark.old_releases
def test_the_tuner_works_on_one_gpu():
    size, rates, device = run(tune_on_one_device, host=ONE_GPU)
    assert size > 2
    assert (rates, device) == (12, "cuda:0")


@pytest.mark.old_releases
@pytest.mark.parametrize("make", [L.Trainer, L.Fabric])
def test_lightning_lets_the_class_onto_mps(make, monkeypatch):
    """This shows what Lightning's own checks allow, and nothing about MPS itself."""
    for package in (L.pytorch, L.fabric):
        monkeypatch.setattr(package.accelerators.MPSAccelerator, "is_available", lambda *_: True)
    monkeypatch.setattr(L.fabric.accelerators.mps, "_get_all_available_mps_gpus", lambda: [0])
    strategy = AnyReduceStrategy() if make is L.Trainer else fabric.AnyReduceStrategy()
    assert make(accelerator="mps", strategy=strategy).strategy.root_device.type == "mps"
    assert strategy.launcher is None
    with pytest.raises(ValueError, match="not supported on the MPS"):
        make(accelerator="mps", strategy=type(strategy).__bases__[1]())


def fit_on_a_list_of_devices():
    model = Classifier(0).double()
    for devices in ([2, 0], [2, 1]):  # The group must reopen, though rank 0 stays where it is.
        L.Trainer(devices=devices, strategy="anyreduce", max_epochs=1, **QUIET).fit(model, Data())
    return model.seen_on


def test_the_log_names_physical_gpus_and_a_variable_that_does_nothing():
    host, dead = Host(4, nccl="absent", mask="1,2,3"), {"PL_TORCH_DISTRIBUTED_BACKEND": "gloo"}
    with Job(fit_on_a_list_of_devices, host=host, env=dead, cards_each=2) as job:
        job.start()
        assert job.results(2) == [{"GPU 3"}, {"GPU 1", "GPU 2"}]
        assert re.search(r"rank 0: cuda:2 on .* \(physical GPU 3", job.output())
        assert re.search(r"rank 1: cuda:0 on .* \(physical GPU 1", job.output())
        assert "PL_TORCH_DISTRIBUTED_BACKEND=gloo does nothing" in job.output()
