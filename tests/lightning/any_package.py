"""A model for whichever of Lightning's packages is given. It imports none of them."""

import importlib
import sys
from pathlib import Path

import torch


def model_class(package):
    class Model(importlib.import_module(package).LightningModule):
        def __init__(self, rate: float = 0.3):
            super().__init__()
            self.save_hyperparameters()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(3, 1).double()

        def prepare_data(self):
            """Having one makes Lightning open a Gloo group of its own."""

        def train_dataloader(self):
            points = torch.arange(24.0, dtype=torch.float64).sin().view(8, 3)
            return torch.utils.data.DataLoader(points, batch_size=8 // self.trainer.world_size)

        def training_step(self, x):
            return (self.layer(x) - self.all_gather(x).mean()).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate)

    return Model


def fit(package, **options):
    model = model_class(package)()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = importlib.import_module(package).Trainer(max_epochs=2, **quiet, **options)
    trainer.fit(model)
    return model.state_dict()


def in_this_order(*names):
    """Which strategy each package gives for the name, and what had been imported on the way."""
    loaded = []
    for name in names:
        importlib.import_module(name)
        loaded.append([name for name in ("lightning", "pytorch_lightning") if name in sys.modules])
    makers = ["lightning.Trainer", "lightning.Fabric"]
    makers += ["pytorch_lightning.Trainer", "lightning_fabric.Fabric"]
    strategies = []
    for package, maker in (maker.split(".") for maker in makers):
        made = getattr(sys.modules[package], maker)(accelerator="cpu", strategy="anyreduce")
        strategies.append(type(made.strategy).__module__.removeprefix("anyreduce_lightning."))
    return loaded, strategies


def without_lightning():
    """As where only pytorch-lightning is installed."""
    sys.modules["lightning"] = None
    import anyreduce_lightning  # noqa: F401

    return fit("pytorch_lightning", devices=2, strategy="anyreduce")


def sharded_without_lightning():
    sys.modules["lightning"] = None
    import anyreduce_lightning  # noqa: F401

    fabric = importlib.import_module("lightning_fabric").Fabric(strategy="anyreduce_fsdp")
    trainer = importlib.import_module("pytorch_lightning").Trainer(strategy="anyreduce_fsdp")
    return [
        [base.__module__ for base in type(each.strategy).__bases__] for each in (fabric, trainer)
    ]


def beside_a_release_that_is_too_old():
    import pytorch_lightning

    pytorch_lightning.__version__ = "1.9.5"
    import anyreduce_lightning  # noqa: F401

    pytorch_lightning.Trainer(accelerator="cpu")
    try:
        pytorch_lightning.Trainer(accelerator="cpu", strategy="anyreduce")
    except ImportError as error:
        return error


def from_yaml():
    from lightning.pytorch.cli import LightningCLI

    cli = LightningCLI(model_class("lightning.pytorch"), args=["fit", "--config=config.yaml"])
    saved = Path(cli.trainer.log_dir, "config.yaml").read_text()
    return cli.model.state_dict(), cli.trainer.strategy.plan.backend, saved
