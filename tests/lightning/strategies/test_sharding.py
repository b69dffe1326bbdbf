"""The sharded strategies fit, save, resume, and match one process.

All is in float32, since Lightning's FSDP has no higher precision.
"""

import functools
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

import anyreduce
from anyreduce_lightning import AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy
from anyreduce_lightning import fabric as for_fabric
from tests.lightning import any_package
from tests.lightning.models import QUIET
from tests.sharding import plain
from tests.support.machines import CPU, Host
from tests.support.processes import Job, caught, run, run_ranks, run_script

WINDOWS_PC = Host(2, nccl="absent", gloo="no-transport", cards="unlike")
KINDS = ["fsdp-full", "fsdp-sharded", "fsdp2-full", "fsdp2-sharded", "tensor-sharded"]
ON_CPUS = KINDS[2:] if plain.FSDP2_RUNS_ON_CPUS else KINDS[-1:]
HALF = plain.STEPS // 2


def parallelize(model, mesh):
    if mesh["tensor_parallel"].size() > 1:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model.to(mesh.device_type), mesh["tensor_parallel"], plan)
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def make_strategy(kind, classes, *arguments, ranks=2):
    how, checkpoint = kind.split("-")
    if how == "fsdp":
        strategy = classes[0](auto_wrap_policy={nn.Linear}, state_dict_type=checkpoint)
    else:
        sizes = (ranks, 1) if how == "fsdp2" else (1, ranks)
        strategy = classes[1](*arguments, *sizes, checkpoint == "sharded")
    if torch.cuda.device_count() == 1:
        strategy.parallel_devices = [torch.device("cuda:0")] * ranks
    return strategy


def own_share(batch, strategy):
    share = strategy.distributed_sampler_kwargs
    return batch[share["rank"] :: share["num_replicas"]]


def whole_weights(model):
    return {name.removeprefix("layers."): each for name, each in plain.whole_weights(model).items()}


class Regression(L.LightningModule):
    """An epoch is half of the steps, so that a resume starts where the data does."""

    def __init__(self, seed):
        super().__init__()
        self.layers, self.is_sharded = plain.make_model(seed, torch.float32), False

    def configure_model(self):
        if self.device_mesh and not self.is_sharded:
            self.layers, self.is_sharded = parallelize(self.layers, self.device_mesh), True

    def prepare_data(self):
        """Having one makes Lightning open a Gloo group of its own."""

    def train_dataloader(self):
        steps = range(HALF)
        return DataLoader(steps, None, sampler=DistributedSampler(steps, 1, 0, shuffle=False))

    def training_step(self, step):
        batch = plain.batches().float()[self.current_epoch * HALF + step].to(self.device)
        loss = plain.loss_on(self.layers, own_share(batch, self.trainer.strategy))
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return plain.make_optimizer(self)


def fit(strategy, seed, epochs, devices=2, resume=None, **options):
    options = {"enable_checkpointing": False, "devices": devices, **QUIET, **options}
    if devices > 1 and torch.cuda.device_count() == 1:
        del options["devices"]
    trainer = L.Trainer(strategy=strategy, max_epochs=epochs, **options)
    trainer.fit(Regression(seed), ckpt_path=resume)
    return trainer


def outcome_of(trainer):
    strategy, last_loss = trainer.strategy, trainer.callback_metrics["loss"].item()
    return whole_weights(strategy.model), getattr(strategy, "plan", None), last_loss


def with_a_trainer(kind, classes=(AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy)):
    fit(make_strategy(kind, classes), seed=0, epochs=1).save_checkpoint(kind)
    trainer = fit(make_strategy(kind, classes), seed=1, epochs=2, resume=kind)
    return outcome_of(trainer)


def with_fabric(kind):
    classes = for_fabric.AnyReduceFSDPStrategy, for_fabric.AnyReduceModelParallelStrategy
    for seed, batches in enumerate(plain.batches().float().chunk(2)):
        devices = {} if torch.cuda.device_count() == 1 else {"devices": 2}
        fabric = L.Fabric(strategy=make_strategy(kind, classes, parallelize), **devices)
        fabric.launch()
        model = fabric.setup_module(plain.make_model(seed, torch.float32))
        optimizer = fabric.setup_optimizers(plain.make_optimizer(model))
        state = {"model": model, "optimizer": optimizer}
        if seed:
            fabric.load(f"fabric-{kind}", state)
        for batch in batches:
            loss = plain.loss_on(model, own_share(batch, fabric.strategy).to(fabric.device))
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if not seed:
            fabric.save(f"fabric-{kind}", state)
    last_loss = fabric.all_reduce(loss.detach()).item()
    return whole_weights(model._forward_module), fabric.strategy.plan, last_loss


def each_way(kinds):
    results = {
        f"{kind} {way.__name__}": way(kind)
        for kind in kinds
        for way in (with_a_trainer, with_fabric)
    }
    for kind in kinds:
        assert Path(kind).is_dir() == Path(f"fabric-{kind}").is_dir() == kind.endswith("sharded")
    return results


@functools.cache
def one_process():
    model, (*batches, last) = plain.make_model(0, torch.float32), plain.batches().float()
    plain.train(model, optimizer := plain.make_optimizer(model), batches)
    last_loss = plain.loss_on(model, last).item()
    plain.train(model, optimizer, [last])
    return model.state_dict(), last_loss


def assert_as_one_process(name, result, backend):
    (weights, plan, loss), (expected, expected_loss) = result, one_process()
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5, msg=name)
    assert (plan and plan.backend, loss) == (backend, pytest.approx(expected_loss, abs=1e-5)), name


@pytest.mark.parametrize(
    ("host", "kinds", "backend"),
    [
        pytest.param(WINDOWS_PC, KINDS, "shm", marks=pytest.mark.old_releases),
        pytest.param(Host(1), KINDS, "shm", marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
        # The others split NCCL's group, which simgpu cannot.
        pytest.param(Host(2, nccl="working"), KINDS[:2], "nccl", marks=pytest.mark.exhaustive),
        pytest.param(CPU, ON_CPUS, "shm", marks=[pytest.mark.wine, pytest.mark.exhaustive]),
    ],
    ids=["windows_pc", "one_card", "nccl", "cpu"],
)
def test_each_kind_of_checkpoint(host, kinds, backend):
    for results in run_ranks(each_way, 2, kinds, host=host):
        assert len(results) == 2 * len(kinds)
        for name, result in results.items():
            assert_as_one_process(name, result, backend)


def with_stock_strategies():
    stock = L.pytorch.strategies.FSDPStrategy, L.pytorch.strategies.ModelParallelStrategy
    return {kind: with_a_trainer(kind, stock) for kind in ("fsdp-sharded", "fsdp2-full")}


def test_stocks_strategies_under_run():
    with Job(with_stock_strategies, host=WINDOWS_PC) as job:
        job.start(launcher=["-m", "anyreduce", "run", "-n2"])
        for results in job.results(2):
            for name, result in results.items():
                assert_as_one_process(name, result, backend=None)
        assert "is served by shm" in job.output()


def in_mixed_precision():
    options = {"auto_wrap_policy": {nn.Linear}, "activation_checkpointing_policy": {nn.Linear}}
    return [
        outcome_of(fit(AnyReduceFSDPStrategy(**options), seed=0, epochs=2, precision=precision))
        for precision in ("bf16-mixed", "16-mixed")
    ]


@pytest.mark.exhaustive
def test_mixed_precision_and_activation_checkpointing():
    for results in run_ranks(in_mixed_precision, 2, host=WINDOWS_PC):
        for weights, _, _ in results:
            torch.testing.assert_close(weights, one_process()[0], rtol=0, atol=0.05)


def from_the_command_line():
    from lightning.pytorch.cli import LightningCLI

    strategy = "--trainer.strategy=anyreduce_lightning.AnyReduceFSDPStrategy"
    options = ["--trainer.strategy.backend=gloo", "--trainer.strategy.state_dict_type=sharded"]
    flags = ["--model.seed=0", "--trainer.max_epochs=2", "--trainer.devices=2"]
    trainer = LightningCLI(Regression, args=["fit", strategy, *options, *flags]).trainer
    assert Path(trainer.checkpoint_callback.best_model_path).is_dir()
    return outcome_of(trainer)


@pytest.mark.exhaustive
def test_lightning_cli():
    for result in run_ranks(from_the_command_line, 2, host=Host(2, gloo="crashes-on-gpu")):
        assert_as_one_process("cli", result, "gloo")


def by_name(name, devices):
    trainer = fit(name, seed=0, epochs=2, devices=devices, enable_checkpointing=True)
    assert Path(trainer.checkpoint_callback.best_model_path).exists()
    return outcome_of(trainer)


def test_the_name_starts_the_ranks_and_passes_over_a_broken_nccl():
    for result in run_script(by_name, 2, "anyreduce_fsdp", 2, host=Host(2, nccl="broken")):
        assert_as_one_process("fsdp", result, "shm")
        assert "unhandled system error" in result[1].passed_over["nccl"]


def on_one_device():
    trainer, group = fit("anyreduce_model_parallel", seed=0, epochs=1, devices=1), dist.group.WORLD
    trainer.fit_loop.max_epochs = 2
    trainer.fit(trainer.lightning_module)
    assert dist.group.WORLD is group  # Sharded layers hold on to it.
    offloading = AnyReduceFSDPStrategy(auto_wrap_policy={nn.Linear}, cpu_offload=True)
    return by_name(offloading, 1), by_name("anyreduce_model_parallel", 1)


def test_one_device_gets_a_group_that_outlives_fit():
    for result in run(on_one_device, host=WINDOWS_PC):
        assert_as_one_process("one device", result, "shm")


def test_without_torch_distributed_they_are_refused():
    code = """
import anyreduce, anyreduce_lightning, lightning as L, pytest
for make in (L.Trainer, L.Fabric):
    for name in ("anyreduce_fsdp", "anyreduce_model_parallel"):
        with pytest.raises(anyreduce.BackendError, match="this torch was built without"):
            make(strategy=name)
"""
    with Job(host=Host(2, distributed=False)) as job:
        (job.folder / "script.py").write_text(code)
        process = job.start("script.py", preload="lightning")
        job.wait()
        assert process.returncode == 0


def test_the_standalone_packages_get_classes_of_their_own():
    bases = run(any_package.sharded_without_lightning, host=WINDOWS_PC)
    assert [each[-1] for each in bases] == [
        "lightning_fabric.strategies.fsdp",
        "pytorch_lightning.strategies.fsdp",
    ]


def make_mistakes():
    return {
        "Did you mean 'sync_module_states'": caught(AnyReduceFSDPStrategy, sync_module_state=True),
        "Use backend='gloo'": caught(AnyReduceModelParallelStrategy, 2, 1, True, "gloo"),
        "has no option 'cpu_offload'": caught(AnyReduceModelParallelStrategy, cpu_offload=True),
        "(parallelize_fn)": caught(L.Fabric, strategy="anyreduce_model_parallel"),
        "the devices here are cpu": caught(L.Trainer, accelerator="cpu", strategy="anyreduce_fsdp"),
        "sees 2 GPUs": caught(L.Fabric, devices=3, strategy="anyreduce_fsdp"),
        "needs a process group": caught(
            L.Fabric, strategy=for_fabric.AnyReduceFSDPStrategy(backend="none")
        ),
    }


@pytest.mark.old_releases
def test_mistakes_are_named():
    for words, error in run(make_mistakes, host=WINDOWS_PC).items():
        assert isinstance(error, anyreduce.AnyReduceError)
        assert words in str(error)
