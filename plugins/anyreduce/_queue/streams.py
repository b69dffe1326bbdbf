"""The CUDA streams on which background calls run, so that they hold up no stream of the caller."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from anyreduce._errors import BackendError
from anyreduce._torch.private import has_context

_HIGH_PRIORITY = -1  # Or a short sum would queue behind the blocks of a long kernel.


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def gpus_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    return list({tensor.device for tensor in tensors if tensor.is_cuda})


def gpu_among(arguments: Sequence[object], *, floats_only: bool = False) -> torch.device | None:
    """Return the GPU of the first tensor that is on one, in a collective's arguments."""
    tensors = (each for each in tensors_in(arguments) if each.is_cuda)
    return next((t.device for t in tensors if t.is_floating_point() or not floats_only), None)


def on_this_threads_gpu() -> contextlib.AbstractContextManager[object]:
    """Return what makes it current on another thread. A new one would open a context on GPU 0."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    return torch.cuda.device(gpu if gpu >= 0 and has_context(gpu) else -1)


def refuse_capture(tensors: Iterable[Tensor]) -> None:
    """Raise if a CUDA graph is recording. It would hold our copies, and not the host's part."""
    for gpu in gpus_of(tensors):
        with torch.cuda.device(gpu):
            if torch.cuda.is_current_stream_capturing():
                raise BackendError(
                    "A CUDA graph is being captured, and only NCCL's collectives can be part of "
                    "one.\nMake this call outside the graph. For DDP, give the model to "
                    "torch.cuda.make_graphed_callables() before you wrap it."
                )


class SideStreams(dict[torch.device, torch.cuda.Stream]):
    """A stream for each GPU, made at its first use."""

    def __missing__(self, gpu: torch.device) -> torch.cuda.Stream:
        stream = self[gpu] = torch.cuda.Stream(gpu, priority=_HIGH_PRIORITY)
        return stream

    def precede_current_streams(self) -> None:
        for gpu, stream in list(self.items()):
            torch.cuda.current_stream(gpu).wait_stream(stream)

    def follow_current_streams(self) -> None:
        for gpu, stream in list(self.items()):
            stream.wait_stream(torch.cuda.current_stream(gpu))


@contextlib.contextmanager
def on_streams(streams: Iterable[torch.cuda.Stream]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            # The device first, or to leave the stream would start a context on GPU 0.
            stack.enter_context(torch.cuda.device(stream.device))
            stack.enter_context(torch.cuda.stream(stream))
        yield


def _unflagged(tensor: Tensor) -> Tensor:
    """Drop a pending conjugation or sign. torch would work on a copy, and then write it back."""
    if tensor.is_conj() or tensor.is_neg():
        return torch.empty(0, device=tensor.device).set_(tensor.untyped_storage())
    return tensor


class StreamOrder:
    """Orders one call after its caller's work so far, and a waiter's work after the call.

    Attributes:
        streams: Where the call runs: one for each GPU of its tensors.
    """

    def __init__(self, tensors: Sequence[Tensor], side_streams: SideStreams) -> None:
        self.streams = [side_streams[gpu] for gpu in gpus_of(tensors)]
        self._ready = [torch.cuda.current_stream(s.device).record_event() for s in self.streams]
        self._done: list[torch.cuda.Event] = []
        for tensor in tensors:
            if tensor.is_cuda:  # It may be freed while the last copy is still to come.
                _unflagged(tensor).record_stream(side_streams[tensor.device])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for stream, ready in zip(self.streams, self._ready, strict=True):
            stream.wait_event(ready)
        try:
            with on_streams(self.streams):
                yield
        finally:
            self._done = [stream.record_event() for stream in self.streams]

    def precede_current_streams(self) -> None:
        for stream, done in zip(self.streams, self._done, strict=False):
            torch.cuda.current_stream(stream.device).wait_event(done)

    def is_done(self) -> bool:
        return all(done.query() for done in self._done)
