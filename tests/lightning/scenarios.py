"""Uses of a Trainer. Each returns what must come out the same on any number of ranks."""

import os
import time
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, Subset

from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import GLOBAL_BATCH, QUIET, samples
from tests.support.machines import weights
from tests.support.processes import caught


class Runs:
    """Makes Trainers: ours on several ranks, or stock's on one."""

    def __init__(self, ranks):
        self.ranks = ranks

    def trainer(self, ddp=None, **options):
        strategy = AnyReduceStrategy(**ddp or {}) if self.ranks > 1 else "auto"
        defaults = {"max_epochs": 2, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        return L.Trainer(devices=self.ranks, strategy=strategy, **QUIET, **defaults | options)

    def loader(self, **options):
        """It has no sampler. The one that Lightning injects for training shuffles."""
        return DataLoader(samples(), batch_size=GLOBAL_BATCH // self.ranks, **options)

    def shard(self, trainer, length=None):
        """Dealt out in turn, with no shuffling and no padding."""
        mine = range(trainer.global_rank, length or len(samples()), self.ranks)
        return DataLoader(Subset(samples(), mine), batch_size=GLOBAL_BATCH // self.ranks)

    def fit(self, model, ddp=None, ckpt_path=None, **options):
        trainer = self.trainer(ddp, use_distributed_sampler=False, **options)
        trainer.fit(model, self.shard(trainer), self.shard(trainer), ckpt_path=ckpt_path)
        return trainer


class Net(L.LightningModule):
    def __init__(self, middle=nn.Tanh):
        super().__init__()
        torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
        self.layers = nn.Sequential(nn.Linear(5, 8), middle(), nn.Linear(8, 2))

    def loss(self, x, y):
        return nn.functional.cross_entropy(self.layers(x.to(self.dtype)), y)

    def training_step(self, batch):
        return self.loss(*batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(*batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.layers(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}


class Downloading(L.LightningDataModule):
    def __init__(self, runs):
        super().__init__()
        self.runs, self.file = runs, Path("downloaded")

    def prepare_data(self):
        if not self.file.exists():
            time.sleep(0.5)
            self.file.touch()

    def setup(self, stage):
        assert self.file.exists()

    def train_dataloader(self):
        # One batch is the whole set, so that the injected sampler's shuffle changes nothing.
        return DataLoader(samples(), batch_size=len(samples()) // self.runs.ranks, num_workers=1)

    def val_dataloader(self):
        return self.runs.loader()

    test_dataloader = predict_dataloader = val_dataloader


def every_entry_point_in_a_row(runs):
    model, data, trainer = Net(), Downloading(runs), runs.trainer(num_sanity_val_steps=1)
    found = {"untrained": trainer.validate(model, data, verbose=False)}
    trainer.fit(model, data)
    found["tested"] = trainer.test(model, data, verbose=False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, data)
    own = torch.cat(trainer.predict(model, data))
    dealt = trainer.strategy.all_gather(own.to(trainer.strategy.root_device)).cpu()
    predicted = dealt.view(runs.ranks, -1, 2).transpose(0, 1).flatten(0, 1)
    return found | {"predicted": predicted, "steps": trainer.global_step, "weights": weights(model)}


class Adversaries(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.forger = nn.Linear(5, 5)

    def training_step(self, batch):
        x, y = batch
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            optimizer.zero_grad()
            for last in (False, True):
                with optimizer.toggle_model(sync_grad=last):
                    self.manual_backward(sign * self.loss(self.forger(x) + last, y))
            self.clip_gradients(optimizer, 0.2, "norm")
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (self.layers, self.forger)]


def two_optimizers_by_hand(runs):
    runs.fit(model := Adversaries(), {"find_unused_parameters": True})
    return weights(model)


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.rare, self.never = nn.Linear(5, 1), nn.Linear(5, 1)

    def training_step(self, batch):
        x, y = batch
        loss = self.loss(x, y)
        if len(outliers := x[x[:, 2] > 1.2]):  # On some ranks only, and at times on none.
            loss = loss + self.rare(outliers).square().sum() / len(x)
        return loss


def unused_parameters(runs):
    runs.fit(model := Branching(), {"find_unused_parameters": True})
    return weights(model)


class Overflowing(Net):
    def training_step(self, batch):
        overflows = self.global_step == 1 and self.global_rank == self.trainer.world_size - 1
        return self.loss(*batch) * (1e9 if overflows else 1)


def float16_with_an_overflow_on_one_rank(runs):
    scaler = torch.amp.GradScaler(init_scale=64)
    runs.fit(model := Overflowing().float(), plugins=MixedPrecision("16-mixed", "cuda", scaler))
    assert scaler.get_scale() == 32
    return weights(model)


def bfloat16(runs):
    runs.fit(model := Net().float(), precision="bf16-mixed", max_epochs=1)
    return weights(model)


class Logging(Net):
    def training_step(self, batch):
        x = batch[0]
        for name in ("mean", "sum", "min", "max"):
            value = getattr(x, name)()
            self.log(name, value, on_step=True, on_epoch=True, reduce_fx=name, sync_dist=True)
        if self.global_rank == 0:
            self.log("first", x[0, 0], rank_zero_only=True, sync_dist=True)
        return super().training_step(batch)


def sync_dist_with_each_reduction(runs):
    trainer = runs.fit(Logging())
    return {name: value for name, value in floats(trainer.logged_metrics).items() if "_" in name}


class Contrastive(Net):
    def training_step(self, batch):
        own = self.layers(batch[0])
        everyone = self.all_gather({"embedded": own}, sync_grads=True)["embedded"].view(-1, 2)
        assert self.trainer.world_size == 1 or not self.all_gather(own).requires_grad
        return (own @ everyone.t()).logsumexp(1).mean()


def all_gather_with_gradients(runs):
    runs.fit(model := Contrastive())
    return weights(model)


class Scorer(L.Callback):
    def setup(self, trainer, model, stage):
        self.largest = torchmetrics.MaxMetric().to(trainer.strategy.root_device)

    def on_test_batch_end(self, trainer, model, outputs, batch, index):
        self.largest.update(batch[0])

    def on_test_epoch_end(self, trainer, model):
        model.log("in a callback", self.largest.compute())


class Scored(Net):
    def __init__(self):
        super().__init__()
        accuracy, ranking = torchmetrics.Accuracy("binary"), torchmetrics.AUROC("binary")
        self.scores = torchmetrics.MetricCollection({"accuracy": accuracy, "ranking": ranking})

    def test_step(self, batch):
        self.scores.update(self.layers(batch[0]).softmax(1)[:, 1], batch[1])
        self.log_dict(self.scores)


def torchmetrics_on_uneven_shards(runs):
    trainer = runs.trainer(use_distributed_sampler=False, callbacks=[Scorer()])
    return trainer.test(Scored(), runs.shard(trainer, length=37), verbose=False)


class Worsening(Net):
    def validation_step(self, batch):
        self.log("loss", self.loss(*batch) + 9 * (self.current_epoch > 1), sync_dist=True)


def checkpoints_early_stopping_and_resuming(runs):
    def callbacks():
        return [ModelCheckpoint("saved", monitor="loss"), EarlyStopping("loss", patience=2)]

    first = runs.fit(Worsening(), callbacks=callbacks(), enable_checkpointing=True, max_epochs=9)
    best = first.checkpoint_callback.best_model_path
    options = {"callbacks": callbacks(), "enable_checkpointing": True, "max_epochs": 3}
    resumed = runs.fit(model := Net(), ckpt_path=best, **options)
    assert (first.current_epoch, Path(best).name) == (4, "epoch=1-step=8.ckpt")
    return resumed.global_step, weights(model)


def sync_batch_norm(runs):
    model = Net(middle=lambda: nn.BatchNorm1d(8))
    trainer = runs.fit(model, sync_batchnorm=True)
    return weights(model), model.layers[1].running_var, floats(trainer.callback_metrics)


def ddp_options(runs):
    options = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": 1}
    runs.fit(model := Net(), options | {"broadcast_buffers": False})
    return weights(model)


def comm_hooks(runs):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def counting(calls, bucket):
        calls.append(bucket.index())
        return default_hooks.fp16_compress_hook(None, bucket)

    runs.fit(model := Net().float(), {"ddp_comm_hook": counting, "ddp_comm_state": (calls := [])})
    assert len(calls) == (8 if runs.ranks > 1 else 0)
    return weights(model)


def refusals(runs):
    """Not compared with one process, which has nothing to refuse."""
    if torch.distributed.is_available():
        return [caught(runs.fit, Branching(), max_epochs=3)]
    return [
        caught(sync_batch_norm, runs),
        caught(runs.fit, Net(middle=lambda: nn.SyncBatchNorm(8))),
        caught(runs.fit, Net(), {"ddp_comm_hook": print}),
    ]


# With how far each may be from one process: half-precision types round each rank's part.
EVERYWHERE = {
    every_entry_point_in_a_row: 1e-10,
    two_optimizers_by_hand: 1e-10,
    unused_parameters: 1e-10,
    float16_with_an_overflow_on_one_rank: 5e-3,
    bfloat16: 2e-2,
    sync_dist_with_each_reduction: 1e-10,
    all_gather_with_gradients: 1e-10,
    torchmetrics_on_uneven_shards: 1e-6,  # It computes in float32.
    checkpoints_early_stopping_and_resuming: 1e-10,
    ddp_options: 1e-10,
}
WITH_TORCH_DISTRIBUTED = {sync_batch_norm: 1e-10, comm_hooks: 5e-3}


def run_all(ranks):
    torch.set_default_dtype(torch.float64)
    scenarios = [*EVERYWHERE, *(WITH_TORCH_DISTRIBUTED if torch.distributed.is_available() else ())]
    runs = Runs(ranks)
    return {scenario: scenario(runs) for scenario in scenarios + [refusals] * (ranks > 1)}
