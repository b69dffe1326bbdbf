"""The part of the strategy that is only for Fabric."""

from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from anyreduce._adapter import Replica
from anyreduce_lightning._strategy import AnyReduce
from anyreduce_lightning._upstream.hooks import FabricHooks


class FabricStrategy(AnyReduce, FabricHooks):
    @override
    def setup_module(self, module: nn.Module) -> Any:
        if self._is_single_device:
            self._make_plan()  # One device need not call launch().
            return module
        if group := self._own_group:
            return group.wrap(module, **self._ddp_options)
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


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Replica) else module
