"""Backend "nccl": torch.distributed's own default group, untouched."""

import contextvars
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.base import Backend
from anyreduce._backends.library import blank_bytes, errors_from, from_bytes, reduced, to_bytes
from anyreduce._errors import CollectiveError

# `anyreduce run` steps into init_process_group, and must leave our own calls alone.
opening_stock_group = contextvars.ContextVar("opening_stock_group", default=False)


class Nccl(Backend):
    def __init__(
        self,
        store: "dist.Store",
        rank: int,
        world_size: int,
        device: torch.device,
        timeout: float,
        library: str = "nccl",  # The probe tries stock Gloo in the same way.
    ) -> None:
        super().__init__(rank, world_size, timeout)
        self._device = device
        earlier = opening_stock_group.set(True)
        try:
            dist.init_process_group(
                library,
                store=store,
                rank=rank,
                world_size=world_size,
                timeout=timedelta(seconds=timeout),
            )
        finally:
            opening_stock_group.reset(earlier)
        self._process_group = dist.group.WORLD

    @override
    def _begin(self, description: str) -> None:
        if dist.group.WORLD is not self._process_group:
            raise CollectiveError(
                "This group ended with torch.distributed.destroy_process_group()."
            )

    @override
    @errors_from("NCCL")
    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        tensor.copy_(reduced(tensor, op, self._device, self.world_size, dist.all_reduce))

    @override
    @errors_from("NCCL")
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        data = to_bytes(tensor, self._device)
        dist.broadcast(data, source)
        if self.rank != source:
            from_bytes(tensor, data)

    @override
    @errors_from("NCCL")
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        parts = [blank_bytes(output, self._device) for output in outputs]
        dist.all_gather(parts, to_bytes(tensor, self._device))
        for output, part in zip(outputs, parts, strict=True):
            from_bytes(output, part)

    @override
    @errors_from("NCCL")
    def _barrier(self) -> None:
        dist.barrier(device_ids=[self._device.index])

    @override
    def _close(self) -> None:
        if dist.group.WORLD is self._process_group:
            dist.destroy_process_group()
