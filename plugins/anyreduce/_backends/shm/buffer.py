"""The shared memory through which ranks exchange data, and the signals that order its use.

The buffer has three stages, and in each a rank owns a slot in every lane. In a step, a rank signals
every peer and waits for all their signals. Until its next step, it may then read the previous
stage, and write the current one and the next.

A signal says that this rank's writes and reads are over, so it waits for a GPU's copies first.
"""

import functools
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyreduce._backends.descriptions import disagreement
from anyreduce._backends.shm.chunks import read_chunk, write_chunk
from anyreduce._backends.shm.pinning import PinnedMemory
from anyreduce._rendezvous.monitor import PeerMonitor

SLOT_BYTES = 1 << 20
_SPIN = 1e-3  # Seconds for which a rank busy-waits, before it sleeps.
_STAGES = 3
PREVIOUS, CURRENT, NEXT = -1, 0, 1


def buffer_bytes(world_size: int, lanes: int) -> int:
    return _STAGES * lanes * world_size * SLOT_BYTES


class SharedBuffer:
    def __init__(self, rank: int, world_size: int, mesh: PeerMonitor, memory: mmap.mmap) -> None:
        self.rank, self.world_size = rank, world_size
        self._mesh = mesh
        # The tensor keeps the mapping alive, and the last view of it to go unmaps it.
        whole = torch.frombuffer(memory, dtype=torch.uint8).view(
            -1, _STAGES, world_size, SLOT_BYTES
        )
        self._pinned_memory = PinnedMemory(whole)
        # Making a view takes as long as adding a few thousand numbers.
        self._views = functools.lru_cache(256)(functools.partial(_views, whole))
        self._steps = self._calls = 0
        self._description, self._timeout = "", 0.0

    def begin(self, description: str, timeout: float) -> None:
        self._calls += 1
        self._description, self._timeout = f"{description} (call {self._calls})", timeout

    def slots(
        self, stage: int, dtype: torch.dtype, lane: int = 0, shape: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """Return each rank's slot: whole and flat, or its start in the given shape."""
        return self._views(lane, (self._steps + stage) % _STAGES, dtype, shape)

    def put(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        read_chunk(tensor, start, slot, non_blocking=self._pinned_memory.allows_async(tensor))

    def take(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        write_chunk(tensor, start, slot, non_blocking=self._pinned_memory.allows_async(tensor))

    def step(self, meanwhile: Callable[[], None] | None = None) -> None:
        """End the current stage. `meanwhile` fills the next, and is not waited for."""
        fence = self._pinned_memory.fence()
        if meanwhile:
            meanwhile()
        for event in fence:
            event.synchronize()
        if differing := self._mesh.exchange(self._description, self._timeout, _SPIN):
            raise disagreement(differing)
        self._steps += 1

    def close(self) -> None:
        self._pinned_memory.close()
        del self._pinned_memory, self._views


def _views(
    whole: Tensor, lane: int, stage: int, dtype: torch.dtype, shape: Sequence[int] | None
) -> tuple[Tensor, ...]:
    slots = whole[lane, stage].view(dtype).unbind()
    if shape is None:
        return slots
    return tuple(slot[: torch.Size(shape).numel()].view(shape) for slot in slots)
