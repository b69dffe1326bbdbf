"""Ranks combine a logged value only with the same key's, and say where they part."""

import re

import lightning as L
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import anyreduce
from tests.lightning.models import QUIET
from tests.support.machines import CPU, Host
from tests.support.processes import caught, run_ranks, serve

pytestmark = [pytest.mark.exhaustive, pytest.mark.old_releases]

SCORES = {"cats": 1.0, "dogs": 100.0}


class PerClass(L.LightningModule):
    def __init__(self, orders, **options):
        super().__init__()
        self.orders, self.options, self.layer = orders, options, torch.nn.Linear(1, 1)
        self.means = torch.nn.ModuleDict({name: torchmetrics.MeanMetric() for name in SCORES})
        self.twice = torchmetrics.MeanMetric(sync_on_compute=False) * 2

    def validation_step(self, _):
        for name in self.orders[self.global_rank]:
            self.log(name, SCORES[name], sync_dist=True, batch_size=1, **self.options)
            self.means[name].update(SCORES[name])
            self.log(f"mean of {name}", self.means[name])
        if self.global_rank == 0:
            self.log("own", 5.0, rank_zero_only=True, sync_dist=True, batch_size=1)
            self.twice.update(1.0)
            self.log("twice", self.twice, rank_zero_only=True)


def validate(model, strategy):
    trainer = L.Trainer(devices=2, strategy=strategy, **QUIET)
    return trainer.validate(model, DataLoader([0, 1]), verbose=False)[0]


def log_apart(opens, orders, options):
    if opens == "served":
        serve()
    elif opens == "script":
        torch.distributed.init_process_group("gloo")
    strategy = "ddp" if opens == "served" else "anyreduce"
    both = validate(PerClass([["dogs", "cats"], ["cats", "dogs"]]), strategy)
    return list(both.items()), caught(validate, PerClass(orders, **options), strategy)


OTHER_KEYS = [["cats"], ["dogs"]], {}
OTHER_STEPS = [["cats", "dogs"], ["dogs", "cats"]], {"on_step": True}


@pytest.mark.parametrize(
    ("host", "opens", "mistake"),
    [
        (Host(2, nccl="absent"), "strategy", OTHER_KEYS),
        (Host(2, nccl="absent"), "served", OTHER_STEPS),
        (Host(2, distributed=False), "strategy", OTHER_STEPS),
        pytest.param(Host(2, nccl="working"), "strategy", OTHER_STEPS, marks=pytest.mark.gpu),
        (CPU, "script", OTHER_KEYS),
    ],
    ids=lambda value: str(value) if isinstance(value, Host | str) else "",
)
def test_keys_keep_their_own_values_or_are_named(host, opens, mistake):
    (logged, error), (_, others) = run_ranks(log_apart, 2, opens, *mistake, host=host)
    in_the_order_of_logging = ["dogs", "mean of dogs", "cats", "mean of cats", "own", "twice"]
    assert logged == list(zip(in_the_order_of_logging, [100, 100, 1, 1, 5, 2], strict=True))
    for each in (error, others):
        assert isinstance(each, anyreduce.CollectiveError)
        assert re.search(r"(?s)rank 0: self.log\('cats'\).*rank 1: self.log\('dogs'\)", str(each))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length, 1))


class OutOfStep(L.LightningModule):
    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.layer = mistake, torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return DataLoader(Stream(3 + self.global_rank * (self.mistake == "uneven")))

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).sum(), on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        if self.mistake == "save" and self.global_rank == 0:
            self.trainer.save_checkpoint("by hand.ckpt")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(mistake):
    trainer = L.Trainer(devices=2, strategy="anyreduce", max_epochs=1, **QUIET)
    trainer.strategy.setup_environment()  # As some libraries do, before it has a model.
    return str(caught(trainer.fit, OutOfStep(mistake)))


@pytest.mark.parametrize(
    ("mistake", "clue"),
    [
        ("uneven", r"rank 0: self.log\('loss'\).*\n.*on_train_epoch_end.*epoch 0, batches done: 3"),
        ("save", r"rank 0: barrier.*\n.*test_logging.py:\d+, in .*_epoch_end > .*save_checkpoint"),
    ],
    ids=["uneven", "save"],
)
def test_ranks_out_of_step_show_their_hook_and_batch(mistake, clue):
    for error in run_ranks(fit, 2, mistake):
        assert re.search(clue, error)
