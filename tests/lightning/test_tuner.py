"""The Tuner on ranks that are other processes than the one that called it."""

import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import QUIET, Classifier, Data
from tests.support.machines import weights
from tests.support.processes import caught, run, run_ranks

pytestmark = [pytest.mark.exhaustive, pytest.mark.old_releases]

PLACEHOLDER = 1e-9
SEARCH = {"min_lr": 1e-3, "early_stop_threshold": None}


class Tunable(Classifier):
    def __init__(self):
        super().__init__(0)
        self.double()
        self.lr, self.batch_size = PLACEHOLDER, 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def make_trainer(start_method, **options):
    strategy = AnyReduceStrategy(start_method=start_method)
    options |= {"limit_val_batches": 0, "enable_checkpointing": False}
    return L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=9, **QUIET, **options
    )


def search_and_fit(start_method):
    trainer, model = make_trainer(start_method), Tunable()
    assert "not supported" in str(caught(Tuner(trainer).scale_batch_size, model, datamodule=Data()))
    search = Tuner(trainer).lr_find(model, datamodule=Data(), num_training=20, **SEARCH)
    assert model.lr == search.suggestion() != PLACEHOLDER
    assert weights(model).equal(weights(Tunable()))
    trainer.fit(model, Data())
    return model.lr, weights(model)


@pytest.mark.parametrize("method", ["spawn", "fork"] if sys.platform == "linux" else ["spawn"])
def test_the_rate_comes_back_and_training_is_that_of_subprocess_ranks(method):
    expected, _ = run_ranks(search_and_fit, 2, "popen")
    torch.testing.assert_close(run(search_and_fit, method), expected, rtol=0, atol=1e-10)


def fit_with_the_callback(update_attr):
    finder = L.pytorch.callbacks.LearningRateFinder(
        num_training_steps=20, update_attr=update_attr, **SEARCH
    )
    make_trainer("fork", callbacks=[finder]).fit(model := Tunable(), Data())
    return model.lr, finder.optimal_lr.suggestion()


@pytest.mark.skipif(sys.platform != "linux", reason="no fork")
@pytest.mark.parametrize("update_attr", [True, False])
def test_so_does_that_of_the_callback(update_attr):
    rate, suggestion = run(fit_with_the_callback, update_attr)
    assert rate == (suggestion if update_attr else PLACEHOLDER)


class BringsItsFinder(Classifier):
    def configure_callbacks(self):
        return L.pytorch.callbacks.LearningRateFinder(num_training_steps=20, **SEARCH)


def fit_with_the_rate_on_the_data():
    (data := Data()).lr = PLACEHOLDER
    make_trainer("fork").fit(BringsItsFinder(0).double(), data)
    return data.lr


@pytest.mark.skipif(sys.platform != "linux", reason="no fork")
def test_so_does_a_datamodules_from_the_models_own_callback():
    assert run(fit_with_the_rate_on_the_data) >= SEARCH["min_lr"]
