"""A small classifier in float64, whose global batches are the same on any number of ranks."""

import functools
import os

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import anyreduce_lightning  # noqa: F401
from tests.support.machines import placement, weights
from tests.support.processes import run

GLOBAL_BATCH = 12
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def samples():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4 * GLOBAL_BATCH, 5, generator=generator, dtype=torch.float64)
    return TensorDataset(x, (x[:, 0] + x[:, 1] > 0).long())


class Data(L.LightningDataModule):
    def prepare_data(self):
        """Having one makes Lightning open a Gloo group of its own."""

    def _loader(self):
        # The sampler that Lightning injects deals samples out in turn, so batches line up.
        dataset = samples()
        sampler = torch.utils.data.DistributedSampler(
            dataset, self.trainer.world_size, self.trainer.global_rank, shuffle=False
        )
        return DataLoader(dataset, GLOBAL_BATCH // self.trainer.world_size, sampler=sampler)

    train_dataloader = val_dataloader = test_dataloader = _loader


class Classifier(L.LightningModule):
    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(rank)  # Ranks start apart, so the initial broadcast matters.
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.positives = torchmetrics.CatMetric()  # A list state, of uneven length.
        self.seen_on = set()

    def training_step(self, batch):
        self.seen_on |= placement(self)
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        x, y = batch
        logits = self.layers(x)
        self.accuracy.update(logits, y)
        self.positives.update(logits[y == 1, 1])
        self.log("accuracy", self.accuracy)
        self.log("loss", nn.functional.cross_entropy(logits, y), sync_dist=True)
        self.log("largest", logits.max(), reduce_fx="max", sync_dist=True)
        self.log("total", logits.sum(), reduce_fx="sum", sync_dist=True)
        self.log("gathered", self.all_gather(logits).sum(), batch_size=1)

    def on_validation_epoch_end(self):
        self.log("positives", float(len(self.positives.compute())))
        self.positives.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


class ManualClassifier(Classifier):
    def __init__(self, rank):
        super().__init__(rank)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def train(model_class=Classifier, callbacks=(), prepare=lambda trainer: trainer, **options):
    torch.set_default_dtype(torch.float64)  # Lightning keeps logged values in the default dtype.
    model = model_class(int(os.environ.get("LOCAL_RANK", 0)))
    options["callbacks"] = [L.pytorch.callbacks.EarlyStopping("loss", patience=99), *callbacks]
    trainer = prepare(L.Trainer(max_epochs=2, precision="64-true", **QUIET, **options))
    trainer.fit(model, datamodule=Data())
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    (tested,) = trainer.test(model, datamodule=Data(), verbose=False)
    metrics |= {f"test {name}": value for name, value in tested.items()}
    return {
        "plan": getattr(trainer.strategy, "plan", None),
        "seen_on": model.seen_on,
        "weights": weights(model),
        "metrics": metrics,
    }


def train_stock():
    stock = {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False}
    return {
        "plain": train(**stock),
        "accumulating": train(**stock, accumulate_grad_batches=2, gradient_clip_val=0.1),
    }


@functools.cache
def one_process():
    return run(train_stock)


def assert_matches_one_process(results, variant="plain"):
    expected = one_process()[variant]
    for result in results:
        assert result["plan"] == results[0]["plan"]
        assert torch.equal(result["weights"], results[0]["weights"])
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=1e-10)
        assert result["metrics"] == pytest.approx(expected["metrics"], rel=0, abs=1e-10)
