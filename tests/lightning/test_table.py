"""The adapter's table fits each of Lightning's packages, and so does what a row cannot say."""

import importlib
import inspect
import sys

import pytest

from anyreduce._errors import DependencyError
from anyreduce_lightning._install import TABLE, rows_for
from anyreduce_lightning._packages import PACKAGES
from tests.support.processes import caught, run

pytestmark = pytest.mark.old_releases

LAUNCHERS = "strategies.launchers.multiprocessing"
CONNECTORS = "trainer.connectors"


def find(package, module, path=""):
    found = importlib.import_module(f"{package}.{module}")
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.name)
@pytest.mark.quick
def test_every_row_resolves(package):
    for row in rows_for(package, has_distributed=False):
        if row.applies:
            row.check()
        else:  # Or the row would name the wrong release, and leave this one unpatched.
            assert not any(hasattr(row.resolve(), name) for name in row.names.split())


def test_every_row_is_for_some_package():
    used = [row for package in PACKAGES for row in rows_for(package, has_distributed=False)]
    assert {(row.names, row.why) for row in used} == {
        (row.names, row.why) for rows in TABLE.values() for row in rows
    }


def ask_without(owner, name, maker):
    delattr(find("lightning", *owner), name)
    for each in [each for each in sys.modules if each.startswith("anyreduce_lightning")]:
        del sys.modules[each]
    importlib.import_module("anyreduce_lightning")
    return caught(find("lightning", *maker), accelerator="cpu", strategy="anyreduce")


@pytest.mark.parametrize(
    ("owner", "name", "maker"),
    [
        (("pytorch.tuner.lr_finder",), "_determine_lr_attr_name", ("pytorch", "Trainer")),
        (("fabric", "Fabric"), "_validate_launched", ("fabric", "Fabric")),
    ],
    ids=["a name that is called", "a name that is patched"],
)
@pytest.mark.exhaustive
def test_a_lightning_that_lacks_a_name_is_refused_when_a_strategy_is_asked_for(owner, name, maker):
    error = run(ask_without, owner, name, maker)
    assert isinstance(error, DependencyError)
    assert "lacks something that anyreduce relies on" in str(error)
    assert name in str(error)


@pytest.mark.parametrize("module", ["_pytorch", "fabric", "pytorch_lightning", "lightning_fabric"])
def test_at_most_five_classes_of_ours_precede_lightnings(module):
    strategies = importlib.import_module(f"anyreduce_lightning.{module}")
    for name in strategies.__all__:
        mro = getattr(strategies, name).__mro__
        are_ours = [kind.__module__.startswith("anyreduce") for kind in mro]
        assert are_ours.index(False) == sum(are_ours) <= 5


def assert_the_shared_names(package, connector, leading):
    stock = find(package, "strategies", "DDPStrategy")(static_graph=True, start_method="spawn")
    assert stock._ddp_kwargs == {"static_graph": True}
    assert (stock._start_method, stock._launcher) == ("spawn", None)
    assert parameters(stock._configure_launcher.__func__) == []

    for name in ("FSDPStrategy", "ModelParallelStrategy"):
        source = inspect.getsource(find(package, "strategies", name))
        assert "self._process_group_backend = self._get_process_group_backend()" in source
        assert "def _configure_launcher(self)" in source

    uses = inspect.getsource(sys.modules[connector.__module__]).count(" ParallelStrategy")
    assert uses == 2  # The import, and the refusal on MPS.

    scripts = find(package, "strategies.launchers", "_SubprocessScriptLauncher")
    assert scripts(None, 2, 1).procs == []
    assert "self._call_children_scripts()" in inspect.getsource(scripts.launch)
    launcher = find(package, LAUNCHERS, "_MultiProcessingLauncher")
    call = ["process_idx", *leading, "function", "args", "kwargs", "return_queue", "global_states"]
    assert parameters(launcher._wrapping_function) == call
    assert 'self._start_method == "spawn"' in inspect.getsource(launcher._wrapping_function)
    assert callable(find(package, LAUNCHERS, "_GlobalStateSnapshot.capture")().restore)
    assert find(package, LAUNCHERS, "_check_missing_main_guard")() is None
    assert not inspect.signature(find(package, LAUNCHERS, "_check_bad_cuda_fork")).parameters


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_trainer(package):
    connector = find(package, f"{CONNECTORS}.accelerator_connector", "_AcceleratorConnector")
    assert_the_shared_names(package, connector, leading=["trainer"])
    assert connector(accelerator="cpu", devices=1, strategy="ddp").is_distributed

    stock = find(package, "strategies", "DDPStrategy")(ddp_comm_hook=print)
    assert (stock._ddp_comm_hook, stock._layer_sync) == (print, None)
    assert parameters(type(stock)._setup_model) == ["model"]
    recover = find(package, LAUNCHERS, "_MultiProcessingLauncher._recover_results_in_main_process")
    assert parameters(recover) == ["worker_output", "trainer"]
    prepare = find(package, f"{CONNECTORS}.data_connector", "_DataConnector.prepare_data")
    assert "with _InfiniteBarrier():" in inspect.getsource(prepare)

    trainer = find(package, "trainer", "Trainer")(accelerator="cpu", logger=False)
    trainer._signal_connector._sigterm_notifier_fn(15, None)
    assert trainer.received_sigterm is trainer._signal_connector.received_sigterm is True
    loop = inspect.getsource(find(package, "loops.training_epoch_loop"))
    assert ("distributed.broadcast" in loop) == ("def _broadcast_sigterm_tensor(self)" in loop)


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabric(package):
    assert_the_shared_names(package, find(package, "connector", "_Connector"), leading=[])
    assert find(package, "utilities.imports", "_IS_INTERACTIVE") is False

    stock = find(package, "strategies", "DDPStrategy")
    assert "self._setup_distributed()" in inspect.getsource(stock.setup_environment)
    assert parameters(stock._set_world_ranks) == []
    control = type(stock()._backward_sync_control)
    assert parameters(control.no_backward_sync) == ["module", "enabled"]
    fabric = find(package, "fabric", "Fabric")
    assert "with _InfiniteBarrier() as barrier:" in inspect.getsource(fabric.rank_zero_first)
    with pytest.raises(RuntimeError, match="must call"):
        fabric(accelerator="cpu", strategy="ddp")._validate_launched()


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_logging_and_the_tuner(package):
    results = find(package, f"{CONNECTORS}.logger_connector.result", "_ResultCollection")
    assert "self.update_metrics(key, value, batch_size)" in inspect.getsource(results.log)
    assert "self._get_cache(result_metric, on_step)" in inspect.getsource(results.metrics)
    log = inspect.getsource(find(package, "core", "LightningModule.log"))
    assert "sync_dist_fn=trainer.strategy.reduce" in log

    caller = inspect.getsource(find(package, "trainer.call", "_call_and_handle_interrupt"))
    handler = caller.split("except _TunerExitException:")[1].split("except ")[0]
    assert handler.split("\n\n")[0].split() == [
        *("_call_teardown_hook(trainer)", "trainer._teardown()"),
        *(
            "trainer.state.status",
            "=",
            "TrainerStatus.FINISHED",
            "trainer.state.stage",
            "=",
            "None",
        ),
    ]
    assert "self.optimal_lr = " in inspect.getsource(find(package, "callbacks.lr_finder"))
