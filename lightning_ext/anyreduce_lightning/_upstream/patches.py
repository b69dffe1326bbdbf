"""What bypasses a strategy, and so has to be replaced. With any other strategy, stock runs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from anyreduce._versions import replace_attribute, require_attributes
from anyreduce_lightning._packages import STRATEGY_NAME, Package
from anyreduce_lightning._upstream.hooks import Hooks, TrainerHooks

_ACCELERATOR_CONNECTOR = "trainer.connectors.accelerator_connector"


def check_devices_first(package: Package, check: Callable[[object, object], None]) -> None:
    """Lightning settles the devices, and fails, before it gives a strategy any say."""
    module = package.module("connector" if package.is_fabric else _ACCELERATOR_CONNECTOR)
    connector = module._Connector if package.is_fabric else module._AcceleratorConnector
    stock, refused_on_mps = connector.__init__, module.ParallelStrategy
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        strategy = given.get("strategy")
        named = isinstance(strategy, str) and strategy.lower() == STRATEGY_NAME
        if named or isinstance(strategy, Hooks):
            check(given.get("accelerator", "auto"), given.get("devices", "auto"))
            # The name serves only to refuse DDP on MPS, which is one device and so no DDP to us.
            module.ParallelStrategy = ()
        try:
            stock(*args, **kwargs)
        finally:
            module.ParallelStrategy = refused_on_mps

    replace_attribute(connector, "__init__", init)


def count_one_device_as_not_distributed(package: Package) -> None:
    """Any DDPStrategy counts as distributed, which brings in a sampler and shuts out the Tuner."""
    connector = package.module(_ACCELERATOR_CONNECTOR)._AcceleratorConnector
    stock = inspect.getattr_static(connector, "is_distributed").fget

    def is_distributed(self: Any) -> bool:
        return not _on_one_device(self.strategy) and bool(stock(self))

    replace_attribute(connector, "is_distributed", property(is_distributed))


def let_one_device_skip_launch(package: Package) -> None:
    fabric = package.module("fabric").Fabric
    _skip_when(fabric, "_validate_launched", lambda self: _on_one_device(self.strategy))


def allow_default_group_without_distributed(package: Package) -> None:
    """These default to torch.distributed.group.WORLD, which such a build does not have."""
    if dist.is_available():
        return
    if package.is_fabric:
        for name in ("all_gather", "all_reduce"):
            _name_a_group(package.module("fabric").Fabric, name, lambda self: self.strategy)
    else:
        module = package.module("core").LightningModule
        _name_a_group(module, "all_gather", lambda self: self.trainer.strategy)


def offer_barrier(package: Package, offer: Callable[[], object]) -> None:
    """For prepare_data() and rank_zero_first(), Lightning opens Gloo whatever the backend."""
    module = package.module("fabric" if package.is_fabric else "trainer.connectors.data_connector")
    stock = module._InfiniteBarrier
    replace_attribute(module, "_InfiniteBarrier", lambda: offer() or stock())


def leave_sigterm_to_the_strategy(package: Package) -> None:
    connector = package.module("trainer.connectors.signal_connector")._SignalConnector
    require_attributes(connector(None), "received_sigterm")
    stock = connector._sigterm_notifier_fn

    @functools.wraps(stock)
    def notify(self: Any, number: int, frame: object) -> None:
        if _on_several_devices(strategy := self.trainer.strategy):
            strategy._on_sigterm(number)
        else:
            stock(self, number, frame)

    replace_attribute(connector, "_sigterm_notifier_fn", notify)
    loop = package.module("loops.training_epoch_loop")._TrainingEpochLoop
    if hasattr(loop, "_broadcast_sigterm_tensor"):  # Not in the oldest releases.
        _skip_when(
            loop,
            "_broadcast_sigterm_tensor",
            lambda self: _on_several_devices(self.trainer.strategy),
        )


def _on_one_device(strategy: object) -> bool:
    return isinstance(strategy, Hooks) and strategy._is_single_device


def _on_several_devices(strategy: object) -> bool:
    return isinstance(strategy, TrainerHooks) and not strategy._is_single_device


def _skip_when(owner: type, name: str, condition: Callable[[Any], bool]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: object) -> None:
        if not condition(self):
            stock(self)

    replace_attribute(owner, name, method)


def _name_a_group(owner: type, name: str, strategy_of: Callable[[Any], object]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: object, data: object, group: object = None, *args: Any, **kwargs: Any) -> Any:
        if group is None and isinstance(strategy_of(self), Hooks):
            group = "world"
        return stock(self, data, group, *args, **kwargs)

    replace_attribute(owner, name, method)
