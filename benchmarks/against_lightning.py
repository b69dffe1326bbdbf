"""An epoch of Lightning's Trainer, against its own strategies. Give "cuda" to run on GPUs."""

import functools
import logging
import os
import sys
import time
import warnings
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

import anyreduce
import anyreduce_lightning  # noqa: F401 (registers the strategy)
from benchmarks.comparison import Times, interleave, require, show

STEPS, BATCH, ROUNDS = 50, 128, 9


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        hidden = [nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(256, 8))

    def training_step(self, batch: Tensor) -> Any:
        return (self.layers(batch) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_fit_start(self) -> None:
        if self.device.type == "cuda":  # Stock does not wait for the stream of DDP's start.
            torch.cuda.synchronize(self.device)

    def on_train_epoch_start(self) -> None:
        self.started = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.weights = nn.utils.parameters_to_vector(self.parameters()).detach().cpu()
        self.seconds = time.perf_counter() - self.started


def compare(accelerator: str, devices: int) -> Times:
    warnings.simplefilter("ignore")
    for name in ("anyreduce", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.set_num_threads(1)
    torch.manual_seed(1)
    batches: Any = list(torch.randn(STEPS * devices, BATCH, 64))
    results: list[Tensor] = []

    def second_epoch(strategy: str) -> float:
        # Stock's store keeps its port for a while.
        os.environ["MASTER_PORT"] = str(20000 + len(results))
        trainer = L.Trainer(
            accelerator=accelerator,
            devices=devices,
            strategy=strategy,
            max_epochs=2,
            barebones=True,
        )
        trainer.fit(model := Regressor(), DataLoader(batches, batch_size=None))
        if dist.is_initialized():
            dist.destroy_process_group()
        results.append(model.weights)
        require(torch.allclose(results[0], model.weights, atol=1e-5), "the weights differ")
        return model.seconds

    strategies = {"stock": "ddp" if devices > 1 else "auto", "anyreduce": "anyreduce"}
    entries = {name: functools.partial(second_epoch, each) for name, each in strategies.items()}
    return interleave(entries, ROUNDS)


if __name__ == "__main__":
    accelerator = sys.argv[1] if sys.argv[1:] else "cpu"
    if accelerator == "cpu" or torch.cuda.device_count() > 1:
        times = anyreduce.launch(compare, 2, args=(accelerator, 2))[0]
        show(f"epoch, {accelerator}, devices=2", times, against="stock")
    show(f"epoch, {accelerator}, devices=1", compare(accelerator, 1), against="stock")
