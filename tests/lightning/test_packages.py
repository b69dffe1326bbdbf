"""Both of Lightning's names, LightningCLI, and files that stock Lightning can open."""

import functools
import os

import lightning as L
import pytest
import torch

import anyreduce
from tests.lightning import any_package
from tests.lightning.models import QUIET, Classifier, Data
from tests.support.machines import Host
from tests.support.processes import Job, run, run_ranks, run_script

BOTH = ["lightning", "pytorch_lightning"]
OURS = "anyreduce_lightning"
CONFIG = """
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  strategy:
    class_path: anyreduce_lightning.AnyReduceStrategy
    init_args:
      backend: shm
      timeout: 120
      start_method: popen
      find_unused_parameters: true
"""


@functools.cache
def one_process():
    return run(any_package.fit, "lightning", accelerator="cpu", devices=1)


@pytest.mark.parametrize(
    ("order", "loaded"),
    [
        ([OURS, *BOTH], [[], ["lightning"], BOTH]),
        (["pytorch_lightning", OURS, "lightning"], [["pytorch_lightning"]] * 2 + [BOTH]),
        (["lightning", OURS, f"{OURS}.pytorch_lightning"], [["lightning"]] * 2 + [BOTH]),
    ],
    ids=["ours first", "pytorch_lightning first", "lightning first"],
)
def test_any_import_order_registers_the_name_and_imports_no_package_unasked(order, loaded):
    strategies = ["_pytorch", "fabric", "pytorch_lightning", "lightning_fabric"]
    assert run(any_package.in_this_order, *order) == (loaded, strategies)


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(Host(2, nccl="absent", gloo="no-transport"), marks=pytest.mark.exhaustive),
        Host(2, distributed=False),
    ],
    ids=str,
)
def test_pytorch_lightning_alone(host):
    for state in run_script(any_package.without_lightning, 2, host=host):
        torch.testing.assert_close(state, one_process(), rtol=0, atol=1e-10)


def test_a_release_that_is_too_old_is_refused_only_to_those_who_ask_for_us():
    refusal = run(any_package.beside_a_release_that_is_too_old)
    assert isinstance(refusal, anyreduce.AnyReduceError)
    assert 'pip install "pytorch-lightning>=2.4"' in str(refusal)


def test_lightning_cli_by_yaml():
    with Job(any_package.from_yaml, host=Host(distributed=False)) as job:
        (job.folder / "config.yaml").write_text(CONFIG)
        job.start()
        for state, backend, saved in job.results(2):
            torch.testing.assert_close(state, one_process(), rtol=0, atol=1e-10)
            assert backend == "shm"
            assert "class_path: anyreduce_lightning.AnyReduceStrategy" in saved


OLD_NAMES = r"""
import pickle
for name in (b"launcher\n_blank", b"hooks\n_SyncControl"):
    print(pickle.loads(b"canyreduce_lightning._upstream." + name + b"\n.").__module__)
"""


def test_the_names_in_a_strategy_that_an_earlier_release_pickled_are_found():
    with Job() as job:
        job.start("-c", OLD_NAMES)
        job.wait()
        assert f"{OURS}._launcher\n{OURS}._strategies.fabric" in job.output()


class Saving(L.Callback):
    def on_validation_end(self, trainer, model):
        """In mid-run, while the model is wrapped and its metrics sync over our group."""
        if trainer.is_global_zero:
            torch.save(model, os.environ["FOLDER"] + "/whole.pt")


def fit_and_save(strategy="anyreduce"):
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **QUIET)
    trainer.callbacks.append(Saving())
    trainer.fit(Classifier(0).double(), Data())
    trainer.save_checkpoint(os.environ["FOLDER"] + "/last.ckpt")


OPEN_WITHOUT_US = """
import sys, types
sys.modules["anyreduce"] = None
sys.modules["anyreduce_lightning"] = types.ModuleType("empty")  # The model's module imports it.
import lightning, torch
from tests.lightning.models import Classifier, Data

whole = torch.load(sys.argv[1] + "/whole.pt", weights_only=False)
trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, logger=False)
trainer.fit(model := Classifier(1).double(), Data(), ckpt_path=sys.argv[1] + "/last.ckpt")
torch.testing.assert_close(whole.state_dict(), model.state_dict(), rtol=0, atol=0)
print("Opened at step", trainer.global_step)
"""


def assert_stock_opens(folder):
    with Job() as job:
        job.start("-c", OPEN_WITHOUT_US, folder)
        job.wait()
        assert "Opened at step 4" in job.output()


def test_checkpoints_and_pickled_models_open_with_stock_lightning(tmp_path):
    run_ranks(fit_and_save, 2, host=Host(distributed=False), env={"FOLDER": tmp_path})
    assert_stock_opens(tmp_path)


def test_stock_also_opens_what_its_own_ddp_saved_under_run(tmp_path):
    script = "from tests.lightning.test_packages import fit_and_save; fit_and_save('ddp')"
    with Job(host=Host(gloo="no-transport"), env={"FOLDER": tmp_path}) as job:
        (job.folder / "train.py").write_text(script)
        job.start("-m", "anyreduce", "run", "-n2", "train.py")
        job.wait()
        assert "is served by shm" in job.output()
    assert_stock_opens(tmp_path)
