"""What the strategy does and refuses before any training."""

import inspect
import os

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils.data import DataLoader, SequentialSampler, TensorDataset

import anyreduce
from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import QUIET, Classifier, Data
from tests.support.machines import Host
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
    with Job(fit_on_one_device, env={"LOCAL_RANK": 1}) as job:  # As a launcher may leave it.
        job.start()
        job.wait()
        job.result(1)
        assert job.output().count("anyreduce: 1 rank, backend none") == 1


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


def fit(backend="auto", **options):
    trainer = L.Trainer(devices=2, strategy=AnyReduceStrategy(backend), **QUIET, **options)
    assert "no plan yet" in str(caught(lambda: trainer.strategy.plan))
    trainer.fit(Classifier(0), datamodule=Data())


def test_a_named_backend_that_is_missing():
    with Job(fit, "NCCL", host=Host(2, nccl="absent")) as job:
        job.start()
        job.wait()
        with pytest.raises(anyreduce.BackendError, match="built without NCCL"):
            job.result()


def test_sync_batchnorm_is_refused_without_torch_distributed():
    with Job(fit, sync_batchnorm=True, host=Host(2, distributed=False)) as job:
        job.start()
        job.wait()
        with pytest.raises(anyreduce.BackendError, match="sync_batchnorm=True needs"):
            job.result()


@pytest.mark.old_releases
def test_the_private_names_of_lightning_that_we_rely_on():
    stock = DDPStrategy(find_unused_parameters=True, ddp_comm_hook=print, start_method="spawn")
    assert stock._ddp_kwargs == {"find_unused_parameters": True}
    assert (stock._ddp_comm_hook, stock._start_method) == (print, "spawn")
    assert (stock._launcher, stock._layer_sync) == (None, None)
    for owner, name, parameters in [
        (DDPStrategy, "_configure_launcher", {"self"}),
        (DDPStrategy, "_setup_model", {"model"}),
        (_AcceleratorConnector, "__init__", {"strategy", "accelerator", "devices"}),
        (_MultiProcessingLauncher, "get_extra_results", {"trainer"}),
        (_MultiProcessingLauncher, "update_main_process_results", {"trainer", "extra"}),
    ]:
        assert parameters <= inspect.signature(getattr(owner, name)).parameters.keys()
    assert "_InfiniteBarrier()" in inspect.getsource(data_connector._DataConnector.prepare_data)
    assert _AcceleratorConnector(accelerator="cpu", devices=1, strategy="ddp").is_distributed
