"""Copies between the shared buffer and a GPU: pinned, asynchronous, and both ways at once."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anyreduce._log import log
from anyreduce._queue.streams import SideStreams
from anyreduce._tensors.chunks import read_chunk, write_chunk

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class _Duplex(NamedTuple):
    gpu: torch.device
    current: torch.cuda.Stream
    to_host: torch.cuda.Stream
    fence: torch.cuda.Event


class PinnedMemory:
    """Pins `memory` at the first CUDA tensor, and tracks the streams that may be using it."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._pinned: bool | None = None
        self._busy: set[torch.cuda.Stream] = set()
        self._side_streams = SideStreams()
        self._duplex: _Duplex | None = None

    def allows_async(self, tensor: Tensor) -> bool:
        """Whether a copy of `tensor` may be non-blocking."""
        # The host applies a pending conjugation or sign at once, to a copy that has not landed.
        if not tensor.is_cuda or tensor.is_conj() or tensor.is_neg():
            return False
        if self._pinned is None:
            self._pinned = self._pin(tensor.device)
        return self._pinned

    def put(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        if (duplex := self._duplex) is None:
            read_chunk(tensor, start, slot, non_blocking=self._track(tensor))
            return
        self._busy.add(duplex.to_host)
        torch.cuda.set_stream(duplex.to_host)  # Its context manager takes as long as a copy.
        try:
            read_chunk(tensor, start, slot, non_blocking=True)
        finally:
            torch.cuda.set_stream(duplex.current)

    def take(self, tensor: Tensor, start: int, slot: Tensor) -> None:
        write_chunk(tensor, start, slot, non_blocking=self._track(tensor))

    @contextlib.contextmanager
    def duplex(self, tensor: Tensor) -> Iterator[None]:
        """In this block, `put` has a stream of its own. It may read what `tensor` holds now."""
        if not self.allows_async(tensor):
            yield
            return
        with torch.cuda.device(gpu := tensor.device):
            current, to_host = torch.cuda.current_stream(), self._side_streams[gpu]
            self._duplex = _Duplex(gpu, current, to_host, torch.cuda.Event())
            try:
                self._catch_up(current)  # With the work that makes `tensor`.
                yield
            except BaseException:
                current.wait_stream(to_host)  # Otherwise the last step has waited for it.
                raise
            finally:
                self._duplex = None

    def put_result(self, result: Tensor, slot: Tensor, *, temporary: bool) -> None:
        """Put a tensor that the current stream is still computing."""
        if duplex := self._duplex:
            self._catch_up(duplex.current)  # With the sum.
            if temporary:
                result.record_stream(duplex.to_host)
        self.put(result, 0, slot)

    def fence(self) -> list[torch.cuda.Event]:
        """Return events that complete when the copies so far have finished."""
        if not self._busy:
            return []
        if (duplex := self._duplex) is None:
            events = [stream.record_event() for stream in self._busy]
        else:
            for stream in self._busy - {duplex.to_host}:
                self._catch_up(stream)  # So that the host waits once.
            events = [duplex.to_host.record_event(duplex.fence)]
        self._busy.clear()
        return events

    def leave_streams(self) -> None:
        """Have the next `fence` cover the copies so far, but no later work on their streams."""
        busy, self._busy = self._busy, set()
        for stream in busy:
            self._busy.add(own := self._side_streams[stream.device])
            own.wait_stream(stream)  # In its place.

    def close(self) -> None:
        if self._pinned:
            with contextlib.suppress(RuntimeError):  # The GPU may be why the group is closing.
                for event in self.fence():
                    event.synchronize()
                with torch.cuda.device(self._device):
                    torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())

    def _catch_up(self, stream: torch.cuda.Stream) -> None:
        """Have the copies to the host wait for `stream`, so that a fence need cover only them."""
        assert self._duplex
        self._duplex.to_host.wait_stream(stream)
        if stream in self._busy:
            self._busy.remove(stream)
            self._busy.add(self._duplex.to_host)

    def _track(self, tensor: Tensor) -> bool:
        """Return `allows_async`. If it is true, the next `fence` covers the copy."""
        if allowed := self.allows_async(tensor):
            duplex, gpu = self._duplex, tensor.device
            known = duplex.current if duplex and duplex.gpu == gpu else None
            self._busy.add(known or torch.cuda.current_stream(gpu))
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
