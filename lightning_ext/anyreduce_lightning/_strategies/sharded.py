"""What comes before an FSDPStrategy or a ModelParallelStrategy, for a Trainer or for Fabric."""

import abc
import inspect
from typing import Any, ClassVar

import torch.distributed as dist
from typing_extensions import override

from anyreduce import BackendError, OptionError, PlacementError
from anyreduce._adapter import DEFAULT_TIMEOUT, TimeoutLike
from anyreduce_lightning._strategies.base import BaseStrategy


class _Sharding(BaseStrategy):
    """Stock's strategy, over a backend that works. It needs a group even on one device."""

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
        options = self._stock_signature().bind_partial(*args).arguments | kwargs
        self._check_options(options)
        self._set_options(backend, reduction, options.get("timeout", timeout))
        super().__init__(*args, **kwargs)

    @abc.abstractmethod
    def _check_options(self, options: dict[str, Any]) -> None: ...

    @override
    def _configure_launcher(self) -> None:
        """Also check the devices, since this is the first hook that knows them."""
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
        if self.num_nodes * self.num_processes > 1:  # So that one device works in a notebook.
            super()._configure_launcher()

    def _get_process_group_backend(self) -> str:
        return str(dist.get_backend())


class Fsdp(_Sharding):
    _stock, _device_types = "FSDPStrategy", ("cuda",)

    @override
    def _check_options(self, options: dict[str, Any]) -> None:
        from torch.distributed.fsdp import FullyShardedDataParallel

        given_by_lightning = ("module", "device_id")
        of_torch = inspect.signature(FullyShardedDataParallel).parameters
        self._refuse_unknown(options, [each for each in of_torch if each not in given_by_lightning])


class ModelParallel(_Sharding):
    _stock, _device_types = "ModelParallelStrategy", ("cuda", "cpu")

    @override
    def _check_options(self, options: dict[str, Any]) -> None:
        self._refuse_unknown(options)
        if self._package.is_fabric and "parallelize_fn" not in options:
            raise OptionError(
                "For Fabric, this strategy needs a function that shards the model.\n"
                "Use strategy=AnyReduceModelParallelStrategy(parallelize_fn)."
            )
