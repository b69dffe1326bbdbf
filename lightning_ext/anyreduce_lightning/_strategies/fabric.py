"""The part of the strategy that is only for Fabric."""

import contextlib
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from typing_extensions import override

from anyreduce._adapter import Replica, Stock
from anyreduce_lightning._strategies.ddp import DataParallel, is_on_one_device

if TYPE_CHECKING:
    from lightning.fabric.strategies.ddp import DDPStrategy as _Stock
else:
    _Stock = object


class FabricStrategy(DataParallel, _Stock):
    _backward_sync_control: Any

    @override
    def setup_module(self, module: nn.Module) -> Any:
        if self._is_single_device:
            self._make_plan()  # One device need not call launch().
            return module
        if group := self._own_group:
            return group.wrap(module, **self._ddp_kwargs)
        return self._once_built(super().setup_module(module))

    @override
    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        if self._uses_ddp:
            return super().all_reduce(tensor, group, reduce_op)
        return self._reduce_without_ddp(tensor, reduce_op)

    @override
    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    @override
    def load_module_state_dict(
        self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True
    ) -> None:
        super().load_module_state_dict(_unwrapped(module), state_dict, strict)

    @override
    def _configure_launcher(self) -> None:
        """Also set the sync control, since this is the first hook that knows the devices."""
        super()._configure_launcher()
        self._backward_sync_control = _SyncControl(
            self._backward_sync_control, self._is_single_device
        )

    @override
    def _set_world_ranks(self) -> None:
        if not self._is_single_device:
            super()._set_world_ranks()

    @override
    def _setup_distributed(self) -> None:
        pass  # setup_environment() has done it.


class _SyncControl:
    """Fabric's no_backward_sync. Pickled Fabric modules hold one, with these attributes."""

    def __init__(self, stock: Any, alone: bool) -> None:
        self._stock, self._alone = stock, alone

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        if self._alone or not enabled:
            return contextlib.nullcontext()
        if isinstance(module, Replica):
            return module.no_sync()
        return self._stock.no_backward_sync(module, enabled)  # type: ignore[no-any-return]


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replica) else module


def validate_launched(stock: Stock, fabric: Any) -> None:
    if not is_on_one_device(fabric.strategy):
        stock(fabric)
