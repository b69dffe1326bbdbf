"""Trains the model of `anyreduce test` through a Trainer that starts its own ranks."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any

import torch

from anyreduce import Plan
from anyreduce._adapter import parity

if TYPE_CHECKING or importlib.util.find_spec("lightning"):
    import lightning.pytorch as pl
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment

    from anyreduce_lightning._pytorch import AnyReduceStrategy
else:
    import pytorch_lightning as pl
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment

    from anyreduce_lightning.pytorch_lightning import AnyReduceStrategy


class _Module(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = parity.make_model()
        self.before = parity.weights_of(self.model)

    def train_dataloader(self) -> Any:
        batches: Any = [parity.share(self.global_rank, self.trainer.world_size)] * parity.STEPS
        return torch.utils.data.DataLoader(batches, batch_size=None)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return parity.loss(self.model, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return parity.make_optimizer(self.model)

    def on_train_end(self) -> None:
        # Through files, and not through the backend that is being checked.
        torch.save(parity.Trained.of(self.model, self.before), f"rank-{self.global_rank}.pt")


def train(device: str, ranks: int) -> tuple[Plan, list[parity.Trained]]:
    kind = device.partition(":")[0]
    if kind == "xpu":
        raise parity.NotApplicable("Lightning has no accelerator for Intel GPUs.")
    shared = [torch.device(device)] * ranks if device == "cuda:0" else None
    strategy = AnyReduceStrategy(timeout=parity.TIMEOUT, parallel_devices=shared)
    trainer = pl.Trainer(
        accelerator=kind,
        devices=1 if shared else ranks,
        strategy=strategy,
        plugins=LightningEnvironment(),  # Also inside a SLURM job.
        use_distributed_sampler=False,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(_Module())
    strategy.barrier()
    if not trainer.is_global_zero:
        sys.exit()
    return strategy.plan, [torch.load(f"rank-{r}.pt", weights_only=False) for r in range(ranks)]
