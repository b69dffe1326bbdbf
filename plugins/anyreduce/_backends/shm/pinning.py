"""Copies between the shared buffer and a GPU: pinned, asynchronous, and both ways at once."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from anyreduce._backends.shm.chunks import read_chunk, write_chunk
from anyreduce._backends.streams import SideStreams, on_streams
from anyreduce._log import log

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class PinnedMemory:
    """Pins `memory` at the first CUDA tensor, and tracks the streams that may be using it."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._pinned: bool | None = None
        self._busy: set[torch.cuda.Stream] = set()
        self._side_streams = SideStreams()
        self._to_host: torch.cuda.Stream | None = None

    def allows_async(self, tensor: Tensor) -> bool:
        """Whether a copy of `tensor` may be non-blocking."""
        # The host applies a pending conjugation or sign at once, to a copy that has not landed.
        if not tensor.is_cuda or tensor.is_conj() or tensor.is_neg():
            return False
        if self._pinned is None:
            self._pinned = self._pin(tensor.device)
        return self._pinned

    def put(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        if self._to_host is None:
            read_chunk(tensor, start, slot, non_blocking=self._track(tensor))
            return
        with on_streams([self._to_host]):
            read_chunk(tensor, start, slot, non_blocking=self._track(tensor))

    def take(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        write_chunk(tensor, start, slot, non_blocking=self._track(tensor))

    @contextlib.contextmanager
    def duplex(self, tensor: Tensor) -> Iterator[None]:
        """In this block, `put` has a stream of its own. It may read what `tensor` holds now."""
        if not self.allows_async(tensor):
            yield
            return
        current = torch.cuda.current_stream(tensor.device)
        to_host = self._to_host = self._side_streams[tensor.device]
        to_host.wait_stream(current)
        try:
            yield
        except BaseException:
            current.wait_stream(to_host)  # Otherwise the last step has waited for it.
            raise
        finally:
            self._to_host = None

    def hand_over(self, result: Tensor) -> None:
        """Let `put` read a tensor that the current stream is computing, and that is soon freed."""
        if self._to_host is not None:
            self._to_host.wait_stream(torch.cuda.current_stream(result.device))
            result.record_stream(self._to_host)

    def fence(self) -> list[torch.cuda.Event]:
        """Return events that complete when the copies so far have finished."""
        if not self._busy:
            return []
        busy, self._busy = self._busy, set()
        if self._to_host is None:
            return [stream.record_event() for stream in busy]
        for stream in busy - {self._to_host}:  # So that the host waits once.
            self._to_host.wait_stream(stream)
        return [self._to_host.record_event()]

    def close(self) -> None:
        if self._pinned:
            with contextlib.suppress(RuntimeError):  # The GPU may be why the group is closing.
                for event in self.fence():
                    event.synchronize()
                with torch.cuda.device(self._device):
                    torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())

    def _track(self, tensor: Tensor) -> bool:
        """Return `allows_async`. If it is true, the next `fence` covers the copy."""
        if allowed := self.allows_async(tensor):
            self._busy.add(torch.cuda.current_stream(tensor.device))
        return allowed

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
