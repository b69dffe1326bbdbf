"""The shared memory through which ranks exchange data, and the signals that order its use.

The buffer has three stages, and in each a rank owns a slot in every lane. In a step, a rank signals
every peer and waits for all their signals. Until its next step, it may then read the previous
stage, and write the current one and the next.

A signal says that this rank's writes and reads are over, so it waits for a GPU's copies first.
"""

import contextlib
import functools
import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyreduce._backends.failures import describe_location, disagreement
from anyreduce._backends.shm.pinning import PinnedMemory
from anyreduce._queue.calls import CallQueue
from anyreduce._rendezvous.monitor import PeerMonitor

_SPIN = 1e-3  # Seconds for which a rank busy-waits, before it sleeps.
_STAGES = 3
PREVIOUS, CURRENT, NEXT = -1, 0, 1


def buffer_bytes(world_size: int, lanes: int, slot_bytes: int) -> int:
    return _STAGES * lanes * world_size * slot_bytes


class SharedBuffer(PinnedMemory):
    """One rank's view of the buffer.

    Attributes:
        first_wait: The seconds that the latest call waited for the other ranks' first signals.
    """

    def __init__(
        self, mesh: PeerMonitor, queue: CallQueue, memory: mmap.mmap, slot_bytes: int
    ) -> None:
        world_size = 1 + len(mesh.connections.inbox)
        self.rank, self.world_size, self.slot_bytes = mesh.rank, world_size, slot_bytes
        self.first_wait = 0.0
        self._mesh, self._queue = mesh, queue
        # The tensor keeps the mapping alive, and the last view of it to go unmaps it.
        whole = torch.frombuffer(memory, dtype=torch.uint8).view(
            -1, _STAGES, world_size, slot_bytes
        )
        super().__init__(whole)
        # Making a view takes as long as adding a few thousand numbers.
        self._views = functools.lru_cache(256)(functools.partial(_views, whole))
        self._steps = self._calls = 0
        self._description, self._timeout = "", 0.0

    def begin(self, description: str, timeout: float) -> None:
        self._calls += 1
        self._description, self._timeout = f"{description} (call {self._calls})", timeout
        self.first_wait = 0.0

    def slots(
        self, stage: int, dtype: torch.dtype, lane: int = 0, shape: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """Return each rank's slot: whole and flat, or its start in the given shape."""
        return self._views(lane, (self._steps + stage) % _STAGES, dtype, shape)

    def duplex(self, tensor: Tensor) -> Any:
        """Only a tensor of several slots gains by it."""
        is_large = tensor.nbytes > self.slot_bytes
        return super().duplex(tensor) if is_large else contextlib.nullcontext()

    def fetch(self, slot: Tensor, device: torch.device) -> Tensor:
        """Return the slot itself for the host, and for another device a copy there."""
        if device.type == "cpu":
            return slot
        self.take(part := torch.empty_like(slot, device=device), 0, slot)
        return part

    def step(self, meanwhile: Callable[[], None] | None = None) -> None:
        """End the current stage. `meanwhile` fills the next, and is not waited for."""
        fence = self.fence()
        if meanwhile:
            meanwhile()
        for event in fence:
            event.synchronize()
        # To spin would take the core, and the GIL, from the program's own work.
        spin = 0.0 if self._queue.runs_unattended() else _SPIN
        started = 0.0 if self.first_wait else time.perf_counter()
        if differing := self._mesh.exchange(self._description, self._timeout, spin):
            locations = self._mesh.exchange(here := describe_location(), self._timeout, spin)
            raise disagreement(self._mesh.names, differing, locations or [here] * self.world_size)
        if started:
            self.first_wait = time.perf_counter() - started
        self._steps += 1

    def close(self) -> None:
        super().close()
        del self._memory, self._views


def _views(
    whole: Tensor, lane: int, stage: int, dtype: torch.dtype, shape: Sequence[int] | None
) -> tuple[Tensor, ...]:
    slots = whole[lane, stage].view(dtype).unbind()
    if shape is None:
        return slots
    return tuple(slot[: torch.Size(shape).numel()].view(shape) for slot in slots)
