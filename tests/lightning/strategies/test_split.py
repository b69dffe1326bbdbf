"""strategy="anyreduce_split", held against stock Lightning on one card."""

import copy
import pathlib
import re

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import anyreduce
from anyreduce_lightning import AnyReduceSplitStrategy
from tests.core.split.models import Block, cards_of, logged, on_host, on_two_cards
from tests.support.machines import Host
from tests.support.processes import run

pytestmark = pytest.mark.exhaustive
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
CLASSES = 3


class Classifier(L.LightningModule):
    """Its steps call its parts, loop over layers, read weights and keep their outputs."""

    def __init__(self, optimizer="Adam", width=8, depth=6):
        super().__init__()
        self.save_hyperparameters()
        self.trunk = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.head = nn.Linear(width, CLASSES)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.area = torchmetrics.AUROC("multiclass", num_classes=CLASSES)
        self.hits, self.cards = [], None

    def forward(self, rows):
        return self.score(rows)

    def score(self, rows):
        rows = self.trunk(rows + torch.zeros(1, device=self.device, dtype=self.dtype))
        for block in self.blocks:
            rows = rows + block(rows)
        return self.head(rows)

    def training_step(self, batch):
        rows, labels = batch
        scores = self.score(rows)
        penalty = sum(each.square().sum() for each in self.parameters())
        self.log("loss", loss := functional.cross_entropy(scores, labels), on_epoch=True)
        self.accuracy(scores, labels)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.cards = cards_of(self)
        return loss + 1e-3 * penalty

    def validation_step(self, batch):
        rows, labels = batch
        self.area.update(scores := self.forward(rows), labels)
        self.log("area", self.area)
        self.hits.append((scores, labels))

    def on_validation_epoch_end(self):
        scores, labels = map(torch.cat, zip(*self.hits, strict=True))
        self.log("hits", (scores.argmax(1) == labels).double().sum())
        self.hits.clear()

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return getattr(torch.optim, self.hparams.optimizer)(self.parameters(), 0.01, eps=1e-3)


class Manual(Classifier):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.clip_gradients(self.optimizers(), 0.1, "norm")
        self.optimizers().step()
        self.optimizers().zero_grad()


class Distilling(Classifier):
    """A checkpoint around a part, and a teacher that a hook averages."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = copy.deepcopy(self.trunk).requires_grad_(False)

    def training_step(self, batch):
        def distance(rows):
            return functional.mse_loss(self.trunk(rows), self.teacher(rows.cos()))

        return super().training_step(batch) + checkpoint(distance, batch[0], use_reentrant=False)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.trunk.parameters()), 0.1)


class Unfreezing(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.trunk)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.trunk, optimizer)


class WithCallbacks(Classifier):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = nn.Sequential(nn.BatchNorm1d(8), self.head)

    def configure_optimizers(self):
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.01)


def loader(width=8):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(18, width, generator=generator)
    return DataLoader(TensorDataset(rows, torch.arange(18) % CLASSES), batch_size=6)


def whole_job(strategy, devices, kind=Classifier, optimizer="Adam", **options):
    def trainer(epochs):
        each = copy.deepcopy(strategy)
        return L.Trainer(strategy=each, devices=devices, max_epochs=epochs, **QUIET, **options)

    torch.manual_seed(0)
    (first := trainer(1)).fit(model := kind(optimizer), loader(), loader())
    first.save_checkpoint("first.ckpt")
    assert set(model.cards) == set(range(devices))
    assert set(cards_of(model)) == {None}
    assert "forward" not in vars(model)
    (second := trainer(2)).fit(model := kind(optimizer), loader(), loader(), ckpt_path="first.ckpt")
    return {
        "logged": on_host(second.callback_metrics),
        "validated": second.validate(model, loader(), verbose=False),
        "predicted": second.predict(model, loader()),
        "weights": model.state_dict(),
        "loaded": on_host(kind.load_from_checkpoint("first.ckpt").state_dict()),
    }


def compare(strategy, tolerance, options):
    options = {"precision": "64-true", "enable_checkpointing": False} | options
    expected, found = whole_job("auto", 1, **options), whole_job(strategy, 2, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert {each.device.type for each in torch.load("first.ckpt")["state_dict"].values()} == {"cpu"}


CLIPPED = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
JOBS = {
    "clipped and accumulated": ("anyreduce_split", 1e-10, CLIPPED),
    "in chunks": (AnyReduceSplitStrategy(shares=(1, 2), chunks=3), 1e-10, CLIPPED),
    "mixed precision": ("anyreduce_split", 2e-3, {"precision": "16-mixed", **CLIPPED}),
    "a teacher": ("anyreduce_split", 1e-10, {"kind": Distilling}),
    "manual": ("anyreduce_split", 1e-10, {"kind": Manual, "optimizer": "Adagrad"}),
}


@pytest.mark.gpu
@pytest.mark.old_releases
@pytest.mark.parametrize(
    "job", [pytest.param(job, marks=[pytest.mark.quick] * (job == "in chunks")) for job in JOBS]
)
def test_fit_resume_validate_and_predict_give_one_cards_result(job):
    on_two_cards(compare, *JOBS[job])


def use_stock_callbacks():
    for make in Unfreezing, lambda: L.pytorch.callbacks.StochasticWeightAveraging(0.01, 1):
        found = []
        for strategy, devices in ("auto", 1), ("anyreduce_split", 2):
            torch.manual_seed(0)
            options = {"max_epochs": 3, "precision": "64-true", "callbacks": make(), **QUIET}
            trainer = L.Trainer(strategy=strategy, devices=devices, **options)
            trainer.fit(model := WithCallbacks(), loader())
            found.append(model.state_dict())
        torch.testing.assert_close(*found, rtol=0, atol=1e-10)


def test_callbacks_that_compare_and_replace_weights():
    on_two_cards(use_stock_callbacks)


def ask_for_chunks(depth):
    messages = logged()
    trainer = L.Trainer(strategy=AnyReduceSplitStrategy(chunks=2), max_steps=1, **QUIET)
    trainer.fit(Classifier(depth=depth), loader())
    return any("`chunks` has had no effect" in each for each in messages)


@pytest.mark.parametrize(("depth", "is_noted"), [(1, True), (8, False)])
def test_it_says_when_no_call_of_a_step_can_be_cut(depth, is_noted):
    assert on_two_cards(ask_for_chunks, depth) == is_noted


class Tunable(Classifier):
    batch_size = 2

    def train_dataloader(self):
        data = TensorDataset(torch.ones(9000, 64), torch.zeros(9000).long())
        return DataLoader(data, self.batch_size)

    val_dataloader = train_dataloader


def find_a_batch_size():
    trainer = L.Trainer(strategy="anyreduce_split", **QUIET)
    tuner = L.pytorch.tuner.Tuner(trainer)
    return tuner.scale_batch_size(Tunable(width=64), steps_per_trial=1, init_val=256)


def test_the_tuner_finds_a_batch_size_also_where_a_full_card_would_spill():
    host = Host(2, memory="4MiB", when_full="spills")
    assert on_two_cards(find_a_batch_size, host=host) == 1024


def fit_a_large_model():
    trainer = L.Trainer(strategy="anyreduce_split", max_epochs=1, **QUIET)
    with trainer.init_module():
        model = Classifier(width=128, depth=26)
    trainer.fit(model, loader(128))
    trainer = L.Trainer(strategy="anyreduce_split", max_epochs=2, **QUIET)
    (saved,) = (trainer.default_root_dir / pathlib.Path("checkpoints")).iterdir()
    trainer.fit(Classifier.load_from_checkpoint(saved), loader(128), ckpt_path=saved)
    return trainer.global_step


def test_a_model_too_large_for_either_card_fits_and_resumes():
    assert on_two_cards(fit_a_large_model, host=Host(2, memory="8MiB,4MiB")) == 6


def with_fabric():
    found = []
    for strategy, devices in ("auto", 1), ("anyreduce_split", 2):
        fabric = L.Fabric(strategy=strategy, devices=devices, precision="64-true")
        for resume in False, True:
            torch.manual_seed(0)
            model = nn.Sequential(*(Block() for _ in range(6)))
            model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), eps=1e-3))
            state = {"model": model, "optimizer": optimizer}
            if resume:
                fabric.load("saved.ckpt", state)
            for rows, labels in fabric.setup_dataloaders(loader()):
                with fabric.no_backward_sync(model):
                    fabric.backward(functional.cross_entropy(model(rows), labels))
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
                optimizer.step()
                optimizer.zero_grad()
            fabric.save("saved.ckpt", state)
        assert set(cards_of(model)) == set(range(devices))
        found.append(on_host(model.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=1e-10)
    with fabric.init_module():
        assert cards_of(Block()) == [None] * 4


@pytest.mark.gpu
@pytest.mark.old_releases
def test_fabric_gives_one_cards_result():
    on_two_cards(with_fabric)


def ask_amiss():
    split = {"strategy": "anyreduce_split"}
    for make in L.Trainer, L.Fabric:
        with pytest.raises(anyreduce.PlacementError, match="the devices here are cpu"):
            make(accelerator="cpu", **split)
        with pytest.raises(anyreduce.PlacementError, match="sees 2 GPUs"):
            make(devices=3, **split)
        with pytest.raises(anyreduce.OptionError, match="would train alone"):
            make(num_nodes=2, **split)
    with pytest.raises(anyreduce.OptionError, match=re.escape("Did you mean 'chunks'?")):
        AnyReduceSplitStrategy(chunk=2)
    with pytest.raises(anyreduce.OptionError, match="3 numbers, for 2 GPUs"):
        L.Trainer(strategy=AnyReduceSplitStrategy(shares=(1, 1, 1)))
    L.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE = True
    return len(L.Trainer(**split).strategy.parallel_devices)


def test_a_request_that_cannot_work_is_refused_and_a_notebook_gets_every_gpu():
    assert run(ask_amiss, host=Host(2)) == 2
