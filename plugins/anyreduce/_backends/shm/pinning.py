"""Pins the shared buffer, so that copies between it and a GPU can be asynchronous."""

import contextlib

import torch
from torch import Tensor

from anyreduce._log import log

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class PinnedMemory:
    """Pins `memory` at the first CUDA tensor, and tracks the streams that may be using it."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._pinned: bool | None = None
        self._busy: set[torch.cuda.Stream] = set()

    def allows_async(self, tensor: Tensor) -> bool:
        """Whether a copy of `tensor` may be non-blocking. If so, the next `fence` covers it."""
        # The host applies a pending conjugation or sign at once, to a copy that has not landed.
        if not tensor.is_cuda or tensor.is_conj() or tensor.is_neg():
            return False
        if self._pinned is None:
            self._pinned = self._pin(tensor.device)
        if self._pinned:
            self._busy.add(torch.cuda.current_stream(tensor.device))
        return self._pinned

    def fence(self) -> list[torch.cuda.Event]:
        """Return events that complete when the copies so far have finished."""
        if not self._busy:
            return []
        busy, self._busy = self._busy, set()
        return [stream.record_event() for stream in busy]

    def close(self) -> None:
        if self._pinned:
            with contextlib.suppress(RuntimeError):  # The GPU may be why the group is closing.
                for event in self.fence():
                    event.synchronize()
                with torch.cuda.device(self._device):
                    torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())

    def _pin(self, device: torch.device) -> bool:
        self._device = device
        with torch.cuda.device(device):  # Or this could start a context on GPU 0.
            start, size = self._memory.data_ptr(), self._memory.nbytes
            error = int(torch.cuda.cudart().cudaHostRegister(start, size, _FOR_EVERY_GPU))
        if error:
            # CUDA keeps the error, and the next kernel to be launched raises it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
            log.warning(
                "anyreduce: CUDA cannot pin shared memory (error %d), so copies will be slower.",
                error,
            )
        return not error
