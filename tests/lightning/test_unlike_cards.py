"""Cards that CUDA and the bus number in opposite orders. Lightning asks for the bus's, too late."""

import os

import lightning as L
import pytest
import torch

import anyreduce
from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import QUIET, Classifier, Data, assert_matches_one_process, train
from tests.support.machines import Host, physical_gpu
from tests.support.processes import Job, caught, run_script

pytestmark = [pytest.mark.exhaustive, pytest.mark.old_releases]


def unlike(gpus=2, **options):
    return Host(gpus, cards="unlike", memory=",".join(["6GiB"] + ["12GiB"] * (gpus - 1)), **options)


def validate_on_one_gpu():
    strategy = "auto" if torch.distributed.is_available() else "anyreduce"  # For all_gather().
    L.Trainer(devices=1, strategy=strategy, **QUIET).validate(
        Classifier(0).double(), Data(), verbose=False
    )


def train_after_a_baseline(strategy):
    if strategy == "ddp":
        from anyreduce._intercept import hooks

        hooks.install()
    validate_on_one_gpu()
    return train(devices=2, strategy=strategy), os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("host", "strategy", "backend"),
    [
        (unlike(nccl="absent"), "anyreduce", "shm"),
        (unlike(nccl="working"), "anyreduce", "nccl"),  # Its probe must count as the ranks do.
        (unlike(3, distributed=False, mask="0,1"), "anyreduce", "shm"),
        (unlike(nccl="absent"), "ddp", None),
    ],
    ids=str,
)
def test_two_gpus_after_one(host, strategy, backend):
    # Rank 1 runs the script again, and so also the baseline on the first card.
    outcomes = run_script(train_after_a_baseline, 2, strategy, host=host, cards_each=2)
    results, masks = zip(*outcomes, strict=True)
    fastest = host.gpus - 1
    assert [result["seen_on"] for result in results] == [{f"GPU {fastest - n}"} for n in range(2)]
    assert getattr(results[0]["plan"], "backend", None) == backend
    assert masks[0] == host.mask
    assert_matches_one_process(results)


def launch_a_fabric_that_was_made_earlier():
    fabric = L.Fabric(devices=2, strategy="anyreduce")
    validate_on_one_gpu()
    fabric.launch()
    return physical_gpu(fabric.device)


def test_it_is_the_launch_that_counts():
    options = {"host": unlike(nccl="absent"), "cards_each": 2}
    assert run_script(launch_a_fabric_that_was_made_earlier, 2, **options) == ["1", "0"]


def open_a_group(how):
    if how == "init":
        return caught(anyreduce.init, device=int(os.environ["RANK"]))
    if how == "own group":
        torch.distributed.init_process_group("gloo")
    return caught(train, devices=2, strategy=AnyReduceStrategy())


@pytest.mark.parametrize("how", ["init", "strategy", "own group"])
def test_two_devices_that_are_one_card_are_refused(how):
    with Job(open_a_group, how, host=unlike(nccl="absent")) as job:
        job.start_rank(0, 2)
        job.start_rank(1, 2, CUDA_DEVICE_ORDER="PCI_BUS_ID")
        for error in job.results(2):
            assert isinstance(error, anyreduce.PlacementError)
            assert "rank 1 has cuda:1, but both are physical GPU 1" in str(error)
