"""What the DDP strategies for Trainer and Fabric share. It precedes DDPStrategy in their MRO."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from anyreduce import Group
from anyreduce._adapter import (
    DDP_OPTIONS,
    DEFAULT_TIMEOUT,
    Stock,
    TimeoutLike,
    backend_of,
    broadcast_object,
    current_group,
)
from anyreduce_lightning._launcher import make_launcher
from anyreduce_lightning._strategies.base import BaseStrategy

T = TypeVar("T")


class DataParallel(BaseStrategy):
    """Stock DDP over a backend that works, and no DDP at all where none is needed."""

    _stock = "DDPStrategy"

    def __init__(
        self,
        backend: str = "auto",
        reduction: str = "auto",
        timeout: TimeoutLike = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
            reduction: Where sums are made: "auto", "cpu", "first_gpu", "sharded" or "hierarchical".
            timeout: How long to wait for another rank, in seconds or as a timedelta.
            **kwargs: As for DDPStrategy, and so for DistributedDataParallel.
        """
        self._refuse_unknown(kwargs, DDP_OPTIONS)
        self._set_options(backend, reduction, timeout)
        super().__init__(**kwargs)

    # One device is rank 0 of 1, whatever variables a launcher has left in the environment.

    @property
    def global_rank(self) -> int:
        return 0 if self._is_single_device else super().global_rank

    @property
    def local_rank(self) -> int:
        return 0 if self._is_single_device else super().local_rank

    @property
    def node_rank(self) -> int:
        return 0 if self._is_single_device else super().node_rank

    @property
    def world_size(self) -> int:
        return 1 if self._is_single_device else super().world_size

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return None if self._is_single_device else super().distributed_sampler_kwargs

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._uses_ddp:
            super().barrier(*args, **kwargs)
        elif group := self._own_group:
            group.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        if group := self._own_group:
            return broadcast_object(backend_of(group), obj, src)
        return super().broadcast(obj, src) if self._uses_ddp else obj

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if own := self._own_group:
            return _gather_with_gradients(tensor, own) if sync_grads else own.all_gather(tensor)
        return super().all_gather(tensor, group, sync_grads) if self._uses_ddp else tensor

    @property
    @override
    def _is_single_device(self) -> bool:
        return bool(self.num_nodes * self.num_processes == 1)

    @property
    def _uses_ddp(self) -> bool:
        return dist.is_available() and not self._is_single_device

    @property
    def _own_group(self) -> Group | None:
        """The group, where Lightning cannot reach it through torch.distributed."""
        return None if self._is_single_device or dist.is_available() else current_group()

    @override
    def _configure_launcher(self) -> None:
        if self._is_single_device:
            return
        in_notebook = self._package.fabric.module("utilities.imports")._IS_INTERACTIVE
        if in_notebook and self._start_method != "fork":
            self._launcher = make_launcher(self, start_method=None)
        elif self._start_method != "popen":
            self._launcher = make_launcher(self, self._start_method)
        else:
            super()._configure_launcher()

    def _once_built(self, ddp: nn.Module) -> nn.Module:
        """Wait for DDP's first broadcast, which stock leaves on a stream that nothing waits for."""
        if self.root_device.type == "cuda":
            torch.cuda.synchronize(self.root_device)
        return ddp

    def _reduce_without_ddp(self, tensor: Tensor, reduce_op: object) -> Tensor:
        if (group := self._own_group) is None or not isinstance(tensor, Tensor):
            return tensor
        op = str(reduce_op or "sum").lower()
        return group.all_reduce(tensor, "mean" if op == "avg" else op)


def is_on_one_device(strategy: object) -> bool:
    return isinstance(strategy, BaseStrategy) and strategy._is_single_device


def run_collective(
    stock: Stock, owner: Any, data: Any, group: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Keep a collective from defaulting to torch.distributed.group.WORLD, where there is none."""
    is_a_model = isinstance(owner, nn.Module)
    strategy = (owner.trainer if is_a_model else owner).strategy
    group = "world" if group is None and isinstance(strategy, BaseStrategy) else group
    return stock(owner, data, group, *args, **kwargs)


class _Gather(torch.autograd.Function):
    """all_gather with gradients, for a torch that has no torch.distributed.nn."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_gather(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = ctx.group.all_reduce(gradient.clone(memory_format=torch.contiguous_format))
        return total[ctx.group.rank], None


_gather_with_gradients: Callable[[Tensor, Group], Tensor] = _Gather.apply
