"""Runs a Future's callback at the place among its group's calls where it was added.

NCCL's Futures are done at once for the host, so a callback's collectives keep the program's order.
If ours ran when the call ended, their place would differ between a fast rank and a slow one.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyreduce._patch import Stock, setting
from anyreduce._queue.calls import CallQueue, refusal
from anyreduce._queue.streams import on_this_threads_gpu

Callback = Callable[[Any], Any]
_Future: Any = torch._C.Future  # Its then() returns this class, and never a subclass.
_UNORDERED = (
    "A callback of collect_all() makes a collective, and its Futures are not all of one group's "
    "calls. Ranks could then make their calls in different orders.\n"
    "Make the collective outside the callback, after wait()."
)


class _Origin(NamedTuple):
    queue: CallQueue | None  # None if it also waits for a Future from elsewhere.
    gpus: Sequence[torch.device]
    parts: Sequence[Any] = ()  # What collect_all() was given.


_origins = weakref.WeakKeyDictionary[Any, _Origin]()


def complete(future: Any, value: object, gpus: Sequence[torch.device]) -> None:
    """A Future's callbacks run on the GPU that is current now, and would open a context there."""
    if not gpus:
        future.set_result(value)
        return
    with torch.cuda.device(gpus[0]):
        future.set_result(value)


def order_callbacks(future: Any, queue: CallQueue, gpus: Sequence[torch.device]) -> None:
    """Queue the callbacks of `future`, and of those that are chained to it."""
    _origins[future] = _Origin(queue, gpus)


def then(stock: Stock, future: Any, callback: Callback) -> Any:
    chained = add_callback(stock, future, callback)
    if origin := _origins.get(future):
        _origins[chained] = origin
    return chained


def collect_all(stock: Stock, futures: list[Any]) -> Any:
    collected = stock(futures)
    if ours := [_origins[future] for future in futures if future in _origins]:
        others_are_done = all(future in _origins or future.done() for future in futures)
        has_a_place = others_are_done and all(origin.queue is ours[0].queue for origin in ours)
        gpus = list({gpu for origin in ours for gpu in origin.gpus})
        _origins[collected] = _Origin(ours[0].queue if has_a_place else None, gpus, tuple(futures))
    return collected


def add_callback(stock: Stock, future: Any, callback: Callback) -> Any:
    origin = _origins.get(future)
    if origin and origin.queue is None:
        return stock(future, setting(refusal, _UNORDERED)(callback))
    if not (origin and origin.queue) or future.done() or origin.queue.in_a_callback():
        return stock(future, callback)
    modes = _modes_of_this_thread()

    def call(_: object) -> Any:
        for each in (*origin.parts, future):
            with contextlib.suppress(Exception):  # An error is the callback's to find.
                _Future.wait(each)  # Though it may be done, this orders the callback's streams.
        with modes:
            return callback(future)

    turn = _Future(origin.gpus)
    added = stock(turn, call)
    origin.queue.put_callback(lambda: complete(turn, None, origin.gpus))
    return added


def _modes_of_this_thread() -> contextlib.AbstractContextManager[None]:
    """Return what gives another thread this one's autograd mode, autocast and current GPU."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    gpu = on_this_threads_gpu()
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
            stack.enter_context(gpu)
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return entered()
