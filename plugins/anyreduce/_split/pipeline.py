"""Copies between cards that let one chunk follow another.

torch's own copy makes each card wait for the other, so that they would take turns. Here the sender
writes to pinned memory and goes on, and only the receiver waits.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_WARNING_SWITCH = "set_warn_on_accumulate_grad_stream_mismatch"


class Pipeline:
    """The streams of one chunk.

    A chunk may come back to the first card, as for a language model's head. That work takes a
    second stream, or the next chunk's first layers would wait behind it.
    """

    def __init__(self, first: torch.device) -> None:
        self.has_returned = False
        self._first = first
        self._main, self._second = torch.cuda.current_stream(first), _second_stream(first)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with torch.cuda.stream(self._second if self.has_returned else self._main):
            yield

    def transfer(self, tensor: Tensor, card: torch.device) -> Tensor:
        self.keep([tensor])
        parcel = _Parcel(tensor.device, card)
        token = _send(tensor, parcel)
        if card == self._first and not self.has_returned:
            self.has_returned = True
            _allow_two_streams()
            self._second.wait_stream(self._main)
            with torch.cuda.device(card):
                torch.cuda.set_stream(self._second)
        return _receive(token, parcel)

    def keep(self, tensors: Sequence[Tensor]) -> None:
        """Before these are used: keep the main stream from reusing their memory too soon."""
        for each in tensors if self.has_returned else ():
            if each.device == self._first and each.layout is torch.strided:
                each.record_stream(self._second)

    def finish(self) -> None:
        """After the last chunk has been started, let the main stream use this one's results."""
        if self.has_returned:
            self._main.wait_stream(self._second)


@functools.cache  # Each stream has a pool of memory to itself.
def _second_stream(card: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(card)


def _allow_two_streams() -> None:
    """Newer torch warns where a tied weight gets gradients from both. That is meant here."""
    if set_warning := getattr(torch.autograd.graph, _WARNING_SWITCH, None):
        set_warning(False)


@dataclasses.dataclass
class _Parcel:
    source: torch.device
    target: torch.device
    contents: tuple[Tensor, torch.cuda.Event] | None = None
    reply: "_Parcel | None" = None  # The gradient's.


# Two nodes, since autograd has a thread for each card, and each must order its own card's work.
# The empty tensor between them is on the sender's card, which gives _Send to that card's thread.
class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, parcel: _Parcel) -> Tensor:
        ctx.parcel = parcel
        on_host = tensor.to("cpu", non_blocking=True)
        parcel.contents = on_host, torch.cuda.current_stream(tensor.device).record_event()
        return tensor.new_empty(0)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple[Tensor, None]:
        return _receive(token, ctx.parcel.reply), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, parcel: _Parcel) -> Tensor:
        assert parcel.contents
        (on_host, event), parcel.contents = parcel.contents, None
        ctx.parcel, ctx.token_device = parcel, token.device
        torch.cuda.current_stream(parcel.target).wait_event(event)
        return on_host.to(parcel.target, non_blocking=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        reply = ctx.parcel.reply = _Parcel(ctx.parcel.target, ctx.parcel.source)
        return _send(gradient, reply).to(ctx.token_device), None


_send: Callable[..., Tensor] = _Send.apply
_receive: Callable[..., Tensor] = _Receive.apply
