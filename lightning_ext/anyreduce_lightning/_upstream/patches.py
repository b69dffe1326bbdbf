"""Patches for the parts of Lightning that bypass a strategy. With any other, stock runs."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from anyreduce._adapter import (
    Stock,
    is_serving,
    named_arguments,
    patch,
    replace,
    require_attributes,
    this_machine,
)
from anyreduce_lightning._packages import STRATEGY_NAMES, Package
from anyreduce_lightning._upstream.hooks import Hooks, TrainerHooks

_ACCELERATOR_CONNECTOR = "trainer.connectors.accelerator_connector"


def check_devices_first(package: Package, check: Callable[[object, object], None]) -> None:
    """Call `check` first, since Lightning chooses devices, and fails, before it asks a strategy."""
    module = package.module("connector" if package.is_fabric else _ACCELERATOR_CONNECTOR)
    refused_on_mps = module.ParallelStrategy

    @patch(module._Connector if package.is_fabric else module._AcceleratorConnector, "__init__")
    def init(stock: Stock, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(stock, args, kwargs)
        strategy = given.get("strategy")
        named = isinstance(strategy, str) and strategy.lower() in STRATEGY_NAMES
        if named or isinstance(strategy, Hooks):
            check(given.get("accelerator", "auto"), given.get("devices", "auto"))
            # The name serves only to refuse DDP on MPS, which is one device and so no DDP to us.
            replace(module, "ParallelStrategy", ())
        try:
            stock(*args, **kwargs)
        finally:  # To stock's value, since another thread may be making a Trainer too.
            replace(module, "ParallelStrategy", refused_on_mps)


def give_ranks_the_same_gpus(package: Package) -> None:
    """An earlier Trainer has set CUDA_DEVICE_ORDER, too late for this process but not for them."""
    launcher = package.module("strategies.launchers.subprocess_script")._SubprocessScriptLauncher

    @patch(launcher, "_call_children_scripts")
    def start(stock: Stock, self: Any) -> None:
        is_ours = hasattr(self, "is_for_anyreduce") or is_serving()
        in_force = this_machine().variables_in_force() if is_ours else {}
        with contextlib.ExitStack() as undo:
            for name, value in in_force.items():
                if (earlier := os.environ.get(name)) is None:
                    undo.callback(os.environ.pop, name)
                else:
                    undo.callback(os.environ.update, {name: earlier})
                os.environ[name] = value
            stock(self)


def count_one_device_as_not_distributed(package: Package) -> None:
    """Stock counts any DDPStrategy as distributed, which adds a sampler and rules out the Tuner."""

    @patch(package.module(_ACCELERATOR_CONNECTOR)._AcceleratorConnector, "is_distributed")
    def is_distributed(stock: Stock, self: Any) -> bool:
        return not _on_one_device(self.strategy) and bool(stock(self))


def let_one_device_skip_launch(package: Package) -> None:
    @patch(package.module("fabric").Fabric, "_validate_launched")
    def validate(stock: Stock, self: Any) -> None:
        if not _on_one_device(self.strategy):
            stock(self)


def allow_default_group_without_distributed(package: Package) -> None:
    """Keep collectives from defaulting to torch.distributed.group.WORLD, where there is none."""

    def call(
        stock: Stock, self: Any, data: Any, group: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if group is None and isinstance(
            (self if package.is_fabric else self.trainer).strategy, Hooks
        ):
            group = "world"
        return stock(self, data, group, *args, **kwargs)

    if dist.is_available():
        return
    if package.is_fabric:
        patch(package.module("fabric").Fabric, "all_gather")(call)
        patch(package.module("fabric").Fabric, "all_reduce")(call)
    else:
        patch(package.module("core").LightningModule, "all_gather")(call)


def offer_barrier(package: Package, offer: Callable[[], object]) -> None:
    """Use our barrier in prepare_data() and rank_zero_first(), where stock always opens Gloo."""
    module = package.module("fabric" if package.is_fabric else "trainer.connectors.data_connector")
    patch(module, "_InfiniteBarrier")(lambda stock: offer() or stock())


def leave_sigterm_to_the_strategy(package: Package) -> None:
    connector = package.module("trainer.connectors.signal_connector")._SignalConnector
    require_attributes(connector(None), "received_sigterm")

    @patch(connector, "_sigterm_notifier_fn")
    def notify(stock: Stock, self: Any, number: int, frame: object) -> None:
        if _on_several_devices(strategy := self.trainer.strategy):
            strategy._on_sigterm(number)
        else:
            stock(self, number, frame)

    def broadcast(stock: Stock, self: Any) -> None:
        if not _on_several_devices(self.trainer.strategy):
            stock(self)

    loop = package.module("loops.training_epoch_loop")._TrainingEpochLoop
    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Not in the oldest releases.
        patch(loop, "_broadcast_sigterm_tensor")(broadcast)


def _on_one_device(strategy: object) -> bool:
    return isinstance(strategy, Hooks) and strategy._is_single_device


def _on_several_devices(strategy: object) -> bool:
    return isinstance(strategy, TrainerHooks) and not strategy._is_single_device
