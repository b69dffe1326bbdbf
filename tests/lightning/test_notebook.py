"""Two GPUs from a real Jupyter kernel. Once it has used CUDA, it cannot fork."""

import os
import signal
import sys

import pytest

from tests.support.machines import CPU, Host
from tests.support.notebook import notebook
from tests.support.processes import TIMEOUT, wait_until

DEFINITIONS = """
    import dataclasses, enum, pathlib, threading, time
    import lightning as L, torch
    import anyreduce_lightning

    torch.set_default_dtype(torch.float64)
    torch.backends.cudnn.deterministic = True
    RATE = 0.3

    @dataclasses.dataclass
    class Shape:
        class Kind(enum.Enum):
            FLAT = 1
        inputs: int = 3
        kind: Kind = Kind.FLAT

    class Points(torch.utils.data.Dataset):
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return torch.arange(3.0).double().add(index).sin()

    class Model(L.LightningModule):
        def __init__(self, shape=Shape(), fault=None):
            super().__init__()
            self.save_hyperparameters("shape")
            torch.manual_seed(0)
            self.layer, self.fault = torch.nn.Linear(shape.inputs, 1), fault
        def training_step(self, x):
            print(f"rank {self.global_rank} is on {x.device}, Zo\\u00eb \\u957f\\n", end="")
            assert torch.backends.cudnn.deterministic
            if self.fault == "raises" and self.global_rank == 1:
                raise ZeroDivisionError("from a cell")
            if self.fault == "stalls":
                pathlib.Path(f"stalled-{self.global_rank}").touch()
                time.sleep(600)
            return (self.layer(x) - 1).square().mean()
        def test_step(self, x):
            self.log("size", self.layer(x).mean(), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    def loader(ranks, **options):
        return torch.utils.data.DataLoader(Points(), batch_size=8 // ranks, **options)

    def fit(model, ranks, strategy="anyreduce", **options):
        trainer = L.Trainer(devices=ranks, strategy=strategy, max_epochs=2, logger=False)
        trainer.fit(model, loader(ranks, **options))
        return trainer
"""
USE_ONE_DEVICE = "stock = fit(expected := Model(), 1, 'auto')"
FIT_AND_TEST = """
    spawning = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    trainer = fit(model := Model(), 2, **spawning)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-10)
    torch.testing.assert_close(trainer.test(model, loader(2)), stock.test(expected, loader(1)))
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert saved["hyper_parameters"] == {"shape": Shape()}
    assert trainer.strategy.plan.backend == "shm"
"""
FABRIC = """
    rows = list(torch.zeros(500, 500))
    def count(fabric):
        assert rows[0].untyped_storage().data_ptr() == rows[1].untyped_storage().data_ptr()
        if not fabric.is_global_zero:
            fabric.all_reduce(torch.ones(1), reduce_op="sum")
            raise SystemExit
        return Shape(int(fabric.all_reduce(torch.ones(1), reduce_op="sum")))
    assert L.Fabric(devices=2, strategy="anyreduce").launch(count) == Shape(2)
"""


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(
            Host(2, nccl="absent", gloo="no-transport"),
            marks=[pytest.mark.old_releases, pytest.mark.exhaustive],
        ),
        Host(2, distributed=False),
    ],
    ids=str,
)
def test_classes_from_cells_reach_the_ranks_and_the_weights_come_back(host):
    with notebook(host, DEFINITIONS) as kernel:
        kernel.succeed(USE_ONE_DEVICE)
        shown = kernel.succeed(FIT_AND_TEST)
        assert "rank 1 is on cuda:1, Zoë 长" in shown
        assert "anyreduce: 2 ranks, backend shm" in shown
        kernel.succeed(FABRIC)
        assert kernel.ranks() == []


@pytest.mark.wine
@pytest.mark.skipif(sys.platform != "win32", reason="the test above covers other systems")
def test_where_there_is_no_fork_stock_refuses_and_ours_trains():
    with notebook(CPU, DEFINITIONS) as kernel:
        assert "forking is not supported" in kernel.run("fit(Model(), 2, 'auto')")[1]
        kernel.succeed(USE_ONE_DEVICE)
        assert "rank 1 is on cpu, Zoë 长" in kernel.succeed(FIT_AND_TEST)


@pytest.mark.skipif(sys.platform != "linux", reason="sends SIGINT, and forks")
def test_a_kernel_forks_while_it_can_and_outlives_errors_and_interrupts():
    with notebook(Host(2, nccl="absent", cards="unlike"), DEFINITIONS) as kernel:
        unsendable = "fit(forked := Model(fault=threading.Lock()), 2)"
        assert "fresh processes" not in kernel.succeed(unsendable)
        kernel.succeed(USE_ONE_DEVICE)
        kernel.succeed("torch.testing.assert_close(forked.state_dict(), expected.state_dict())")
        assert "cannot be sent to them: TypeError: cannot pickle" in kernel.run(unsendable)[1]

        _, error = kernel.run("fit(Model(fault='raises'), 2)")
        assert all(part in error for part in ("ZeroDivisionError", "on rank 1", "in training_step"))
        assert kernel.ranks() == []

        kernel.client.execute("fit(Model(fault='stalls'), 2)", stop_on_error=False)
        wait_until(lambda: len(list(kernel.job.folder.glob("stalled-*"))) == 2, TIMEOUT)
        assert len(kernel.ranks()) == 2
        os.kill(kernel.process.pid, signal.SIGINT)
        kernel.succeed("pass")
        assert kernel.ranks() == []
