"""Backend "nccl": torch.distributed's own default group, untouched."""

import contextlib
import contextvars
import time
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.failures import errors_from
from anyreduce._backends.interface import Backend, BackendContext
from anyreduce._errors import CollectiveError
from anyreduce._patch import setting
from anyreduce._process.timeouts import POLL_INTERVAL, Stopwatch
from anyreduce._tensors.conversions import empty_bytes, from_bytes, reduced, to_bytes
from anyreduce._torch.private import abort_group

_PATIENCE_AFTER_FAILURE = 10.0

# `anyreduce run` intercepts init_process_group, and must leave our own calls alone.
opening_stock_group = contextvars.ContextVar("opening_stock_group", default=False)


class Nccl(Backend):
    is_default_group = True
    _library = "nccl"

    def __init__(self, context: BackendContext) -> None:
        rendezvous = context.rendezvous
        super().__init__(rendezvous.rank, rendezvous.world_size, rendezvous.timeout)
        self._device = context.device
        with setting(opening_stock_group, True):
            dist.init_process_group(
                self._library,
                store=context.store,
                rank=self.rank,
                world_size=self.world_size,
                timeout=timedelta(seconds=self.timeout),
                # Without it, newer torch binds NCCL to the GPU whose number is LOCAL_RANK.
                device_id=self._device if self._library == "nccl" else None,
            )
        self._process_group = dist.group.WORLD

    @override
    def require_usable(self) -> None:
        super().require_usable()
        if dist.group.WORLD is not self._process_group:
            raise CollectiveError(
                "This group ended with torch.distributed.destroy_process_group()."
            )

    @override
    def compare(self, description: str) -> bool:
        if has_monitor := bool(self.monitor.connections.inbox):  # It needs no wait for the GPU.
            with self.guarded():
                self._compare_over_monitor(description)
        return has_monitor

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
        parts = [empty_bytes(output, self._device) for output in outputs]
        dist.all_gather(parts, to_bytes(tensor, self._device))
        for output, part in zip(outputs, parts, strict=True):
            from_bytes(output, part)

    @override
    @errors_from("NCCL")
    def _barrier(self) -> None:
        dist.barrier(device_ids=[self._device.index])

    @override
    def _interrupt(self) -> None:
        super()._interrupt()
        self._abort(patience=0)

    @override
    def _close(self) -> None:
        # To destroy a group, NCCL waits for the other ranks, which may be waiting for this one.
        if self._failure or self.monitor.cause_of_leaving:
            self._abort(_PATIENCE_AFTER_FAILURE)
        elif self.at_exit:  # An exit handler cannot tell sys.exit(1) from success.
            self._abort(self.timeout)
        elif dist.group.WORLD is self._process_group:
            dist.destroy_process_group()

    def _abort(self, patience: float) -> None:
        """Wait for the GPU first: it may yet step the weights by a sum that this would cut off."""
        if dist.group.WORLD is not self._process_group:
            return
        stopwatch = Stopwatch()
        with contextlib.suppress(RuntimeError):  # The failure may be CUDA's.
            while (
                stopwatch.read() < patience and not torch.cuda.current_stream(self._device).query()
            ):
                time.sleep(POLL_INTERVAL / 10)
        abort_group()


class StockGloo(Nccl):
    """Plain init_process_group("gloo"), for probing. Unlike ours, it is given GPU tensors."""

    _library = "gloo"
