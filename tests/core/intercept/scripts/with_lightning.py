"""A Trainer or Fabric with stock's strategies. The argument is JSON, for the constructor."""

import json
import os
import sys

import lightning
import regression
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = regression.make_model(int(os.environ.get("LOCAL_RANK", 0)))

    def prepare_data(self):  # For this, Lightning opens a Gloo group.
        pass

    def train_dataloader(self):
        return DataLoader(regression.samples(), len(regression.samples()))

    def training_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)
        return regression.loss_on(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), regression.RATE)

    def on_train_end(self):
        ranks = self.all_gather(torch.tensor(self.global_rank)).flatten().tolist()
        mean = self.trainer.callback_metrics["rank"].item()
        regression.save(self, self.global_rank, ranks=ranks, mean=mean)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def with_fabric(options):
    fabric = lightning.Fabric(precision="64-true", **options)
    fabric.launch()
    with fabric.rank_zero_first():
        model = regression.make_model(fabric.global_rank)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), regression.RATE))
    batch = fabric.to_device(regression.samples()[fabric.global_rank :: fabric.world_size])
    torch.set_default_dtype(torch.float64)  # Fabric gives outputs that type.
    for _ in range(regression.STEPS):
        optimizer.zero_grad()
        fabric.backward(regression.loss_on(model, batch))
        optimizer.step()
    ranks = fabric.all_gather(torch.tensor(fabric.global_rank)).flatten().tolist()
    mean = fabric.all_reduce(torch.tensor(float(fabric.global_rank))).item()
    regression.save(model, fabric.global_rank, ranks=ranks, mean=mean)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if options.pop("fabric", False):
        with_fabric(options)
    else:
        model = Manual() if options.pop("manual", False) else Model()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=regression.STEPS, precision="64-true", **quiet, **options
        )
        trainer.fit(model)
