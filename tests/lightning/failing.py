"""A script that trains for ever on three ranks: `failing.py FRAMEWORK START_METHOD FAULT`.

It is a script of its own so that its exceptions are uncaught, as a user's would be.
"""

import itertools
import os
import sys
import time
import traceback
from pathlib import Path

import lightning as L
import torch

import anyreduce_lightning.fabric

FRAMEWORK, START_METHOD, FAULT = sys.argv[1:]
STEPS = itertools.count()


def misbehave(rank):
    """Ranks that sleep stand for those in a long step, or in an NCCL call that never returns."""
    step = next(STEPS)
    if step == 0:
        Path(f"pid-{rank}").write_text(str(os.getpid()))
    if FAULT.startswith("raises") and step == 2:
        if FAULT.endswith((str(rank), "all")):
            raise ZeroDivisionError("the first cause")
        if rank == 2:
            time.sleep(600)
    time.sleep(600 if FAULT == "stalls" else 0.01)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, x):
        misbehave(self.global_rank)
        return self.layer(x).sum()

    def predict_step(self, x):
        misbehave(self.global_rank)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class RecordException(L.Callback):
    def on_exception(self, trainer, model, exception):
        Path(f"stopped-{trainer.global_rank}").write_text(
            f"{type(exception).__name__} at step {trainer.global_step}"
        )
        if FAULT == "saves":
            trainer.save_checkpoint("last.ckpt")


def fabric_loop(fabric):
    while True:
        misbehave(fabric.global_rank)
        fabric.barrier()


def main():
    options = {"accelerator": "cpu", "devices": 3}
    if FRAMEWORK == "fabric":
        strategy = anyreduce_lightning.fabric.AnyReduceStrategy(start_method=START_METHOD)
        L.Fabric(strategy=strategy, **options).launch(fabric_loop)
        return
    strategy = anyreduce_lightning.AnyReduceStrategy(start_method=START_METHOD)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = L.Trainer(
        strategy=strategy, max_epochs=-1, callbacks=RecordException(), **options, **quiet
    )
    loader = torch.utils.data.DataLoader(torch.ones(300_000, 1), num_workers=1)
    try:
        getattr(trainer, FRAMEWORK)(Model(), loader)
    except ZeroDivisionError:
        if "quietly" in FAULT:  # As under Hydra.
            traceback.print_exc()
            sys.exit(1)
        if "all" not in FAULT:
            raise
        if trainer.is_global_zero:  # As when a search prunes its last trial.
            time.sleep(5)
            print("Rank 0 has finished")


if __name__ == "__main__":
    main()
