"""Every private name of Lightning's that this adapter relies on. Each has a contract test."""

import functools
import inspect
import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors import data_connector
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from typing_extensions import override

from anyreduce import Plan
from anyreduce._versions import replace_attribute, require_attributes

require_attributes(DDPStrategy, "_configure_launcher", "_setup_model", "setup_distributed")
require_attributes(DDPStrategy(), "_ddp_kwargs", "_ddp_comm_hook", "_layer_sync", "_start_method")
require_attributes(_MultiProcessingLauncher, "get_extra_results", "update_main_process_results")


class HookedDDPStrategy(DDPStrategy):
    """DDPStrategy, with the private hooks and settings that we need under names of our own."""

    _plan: Plan | None = None

    if TYPE_CHECKING:

        @property
        def _alone(self) -> bool: ...

        def _prepare_launch(self) -> None: ...

        def _wrap_without_ddp(self, model: nn.Module) -> nn.Module | None: ...

    @property
    def _ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def _syncs_batch_norm(self) -> bool:
        return self._layer_sync is not None

    @property
    def _has_comm_hook(self) -> bool:
        return self._ddp_comm_hook is not None

    @override
    def _configure_launcher(self) -> None:
        if self._alone:
            return
        self._prepare_launch()
        if self._start_method == "popen":
            super()._configure_launcher()
        else:
            self._launcher = _PlanReturningLauncher(self, start_method=self._start_method)

    @override
    def _setup_model(self, model: nn.Module) -> Any:
        wrapped = self._wrap_without_ddp(model)
        return super()._setup_model(model) if wrapped is None else wrapped


class _PlanReturningLauncher(_MultiProcessingLauncher):
    """The parent of spawned ranks is not one of them, and would not learn the plan."""

    @override
    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        assert isinstance(trainer.strategy, HookedDDPStrategy)
        # As bytes, since Lightning looks through the results and refuses a frozen dataclass.
        return {**super().get_extra_results(trainer), "plan": pickle.dumps(trainer.strategy._plan)}

    @override
    def update_main_process_results(self, trainer: Trainer, extra: dict[str, Any]) -> None:
        assert isinstance(trainer.strategy, HookedDDPStrategy)
        super().update_main_process_results(trainer, extra)
        trainer.strategy._plan = pickle.loads(extra["plan"])


def check_devices_first(
    is_ours: Callable[[object], bool], check: Callable[[object, object], None]
) -> None:
    """Lightning settles the devices, and fails, before it gives a strategy any say."""
    stock = _AcceleratorConnector.__init__
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def init(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        if is_ours(given.get("strategy")):
            check(given.get("accelerator", "auto"), given.get("devices", "auto"))
        stock(*args, **kwargs)

    replace_attribute(_AcceleratorConnector, "__init__", init)


def count_one_device_as_not_distributed(ours: type[HookedDDPStrategy]) -> None:
    """Any DDPStrategy counts as distributed, which brings in a sampler and shuts out the Tuner."""
    stock = inspect.getattr_static(_AcceleratorConnector, "is_distributed").fget

    def is_distributed(connector: _AcceleratorConnector) -> bool:
        strategy = connector.strategy
        return not strategy._alone if isinstance(strategy, ours) else bool(stock(connector))

    replace_attribute(_AcceleratorConnector, "is_distributed", property(is_distributed))


def allow_all_gather_without_distributed(ours: type[HookedDDPStrategy]) -> None:
    """Its default group is torch.distributed.group.WORLD, which such a build does not have."""
    if dist.is_available():
        return
    stock = LightningModule.all_gather

    @functools.wraps(stock)
    def all_gather(
        self: LightningModule, data: Any, group: Any = None, sync_grads: bool = False
    ) -> Any:
        if group is None and isinstance(self.trainer.strategy, ours):
            group = "world"
        return stock(self, data, group, sync_grads)

    replace_attribute(LightningModule, "all_gather", all_gather)


def offer_prepare_data_barrier(offer: Callable[[], AbstractContextManager[None] | None]) -> None:
    """Around prepare_data(), Lightning opens a Gloo group of its own whatever the backend."""
    stock = inspect.getattr_static(data_connector, "_InfiniteBarrier")
    replace_attribute(data_connector, "_InfiniteBarrier", lambda: offer() or stock())
