"""Runs a Future's callback at the place among its group's calls where it was added.

NCCL's Futures are done at once for the host, so a callback's collectives keep the program's order.
If ours ran when the call ended, their place would differ between a fast rank and a slow one.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyreduce._backends.background import CallQueue
from anyreduce._patch import replace

Callback = Callable[[Any], Any]
_Future: Any = torch._C.Future  # Its then() returns this class, and never a subclass.


class _Origin(NamedTuple):
    queue: CallQueue
    gpus: Sequence[torch.device]


_origins = weakref.WeakKeyDictionary[Any, _Origin]()


def order_callbacks(future: Any, queue: CallQueue, gpus: Sequence[torch.device]) -> None:
    """Queue the callbacks of `future`, and of those that are chained to it."""
    _origins[future] = _Origin(queue, gpus)


def _then(future: Any, callback: Callback) -> Any:
    chained = _add(_stock_then, future, callback)
    if origin := _origins.get(future):
        _origins[chained] = origin
    return chained


def _add_done_callback(future: Any, callback: Callback) -> None:
    _add(_stock_add_done_callback, future, callback)


def _add(stock: Callable[[Any, Callback], Any], future: Any, callback: Callback) -> Any:
    origin = _origins.get(future)
    if origin is None or future.done() or origin.queue.in_a_callback():
        return stock(future, callback)
    modes = _modes_of_this_thread()

    def call(_: object) -> Any:
        with contextlib.suppress(Exception):  # An error is the callback's to find.
            _Future.wait(future)  # It is done, but this orders the callback's streams.
        with modes:
            return callback(future)

    turn = _Future(origin.gpus)
    added = stock(turn, call)
    origin.queue.put_callback(lambda: turn.set_result(None))
    return added


def _modes_of_this_thread() -> contextlib.AbstractContextManager[None]:
    """Return what gives another thread this one's autograd mode, autocast and current GPU."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    casts = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    }

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            if gpu >= 0:
                stack.enter_context(torch.cuda.device(gpu))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return entered()


_stock_then, _stock_add_done_callback = _Future.then, _Future.add_done_callback
replace(_Future, "then", _then)
replace(_Future, "add_done_callback", _add_done_callback)
