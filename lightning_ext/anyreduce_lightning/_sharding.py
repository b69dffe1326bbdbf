"""What comes before an FSDPStrategy or a ModelParallelStrategy, for a Trainer or for Fabric."""

import abc
import inspect
from typing import Any, ClassVar

import torch.distributed as dist
from typing_extensions import override

from anyreduce import BackendError, OptionError, PlacementError
from anyreduce._adapter import DEFAULT_TIMEOUT, TimeoutLike
from anyreduce_lightning._choice import BackendChoice
from anyreduce_lightning._upstream.hooks import ShardingHooks


class _Sharding(BackendChoice, ShardingHooks):
    """Stock's strategy, over a backend that works. It needs a group even on one device."""

    _stock: ClassVar[str]
    _device_types: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        *args: Any,
        backend: str = "auto",
        reduction: str = "auto",
        timeout: TimeoutLike = DEFAULT_TIMEOUT,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            *args: As for Lightning's class.
            backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
            reduction: Where sums are made: "auto", "cpu", "first_gpu", "sharded" or "hierarchical".
            timeout: How long to wait for another rank, in seconds or as a timedelta.
            **kwargs: As for Lightning's class.
        """
        if not dist.is_available():
            raise BackendError(
                f"{self._stock} shards a model through torch.distributed, which this torch was "
                'built without.\nInstall a build that has it, or use strategy="anyreduce", which '
                "keeps the whole model on each device."
            )
        stock = inspect.signature(getattr(self._package.module("strategies"), self._stock))
        options = stock.bind_partial(*args).arguments | kwargs
        self._check_options(options)
        self._set_options(backend, reduction, options.get("timeout", timeout))
        super().__init__(*args, **kwargs)

    @property
    @override
    def _is_single_device(self) -> bool:
        return False

    @abc.abstractmethod
    def _check_options(self, options: dict[str, Any]) -> None: ...

    @override
    def _check_devices(self) -> None:
        if (kind := self.parallel_devices[0].type) not in self._device_types:
            raise PlacementError(
                f"{self._stock} runs on {' or '.join(self._device_types)}, but the devices here "
                f'are {kind}.\nSet accelerator="cuda", or use strategy="anyreduce", which keeps '
                "the whole model on each device."
            )
        if self._options.with_environment().backend == "none":
            raise OptionError(
                f'backend="none" was asked for, but {self._stock} needs a process group even on '
                'one device.\nUse backend="auto", and leave ANYREDUCE_BACKEND unset.'
            )


class Fsdp(_Sharding):
    _stock, _device_types = "FSDPStrategy", ("cuda",)

    @override
    def _check_options(self, options: dict[str, Any]) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        given_by_lightning = ("module", "device_id")
        of_torch = inspect.signature(FullyShardedDataParallel).parameters
        self._refuse_unknown(
            options, self._stock, [n for n in of_torch if n not in given_by_lightning]
        )


class ModelParallel(_Sharding):
    _stock, _device_types = "ModelParallelStrategy", ("cuda", "cpu")

    @override
    def _check_options(self, options: dict[str, Any]) -> None:
        self._refuse_unknown(options, self._stock, ())
        if self._package.is_fabric and "parallelize_fn" not in options:
            raise OptionError(
                "For Fabric, this strategy needs a function that shards the model.\n"
                "Use strategy=AnyReduceModelParallelStrategy(parallelize_fn)."
            )
