"""Has activation checkpointing recompute a split model as it first ran.

Stock recomputes on autograd's threads, where our mode is off. It also restores the random state
only of the cards that hold the arguments, so dropout on another card would give wrong gradients.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anyreduce._patch import Stock
from anyreduce._split.call import this_thread
from anyreduce._table import install_on_import
from anyreduce._torch.table import SPLIT

# Two cards' threads may recompute at once, and each sets all generators.
_generators = threading.RLock()


@functools.cache
def serve_checkpointing() -> None:
    handlers: dict[str, Stock] = {
        "CheckpointFunction.forward": _reentrant,
        "_checkpoint_without_reentrant_generator": _non_reentrant,
        "_checkpoint_without_reentrant_generator_impl": _non_reentrant_by_keyword,
    }
    install_on_import(SPLIT, handlers)


def _reentrant(stock: Stock, ctx: Any, function: Any, preserve: bool, *args: Any) -> Any:
    again = _recomputing(function, preserve)
    outputs = stock(ctx, function, False, *args)
    ctx.run_function = again
    return outputs


def _non_reentrant(
    stock: Stock, function: Any, preserve: bool = True, /, *args: Any, **kwargs: Any
) -> Any:
    return stock(_recomputing(function, preserve), False, *args, **kwargs)


def _non_reentrant_by_keyword(stock: Stock, function: Any, *args: Any, **options: Any) -> Any:
    again = _recomputing(function, options.pop("preserve_rng_state", True))
    return stock(again, *args, preserve_rng_state=False, **options)


def _recomputing(function: Callable[..., Any], preserve: bool) -> Callable[..., Any]:
    start = this_thread.call and this_thread.call.snapshot()
    generators = [torch.default_generator, *torch.cuda.default_generators] if preserve else []
    states = {each: each.get_state() for each in generators}

    def again(*args: Any, **kwargs: Any) -> Any:
        with _restored(states), start.snapshot().running() if start else contextlib.nullcontext():
            return function(*args, **kwargs)

    return again


@contextlib.contextmanager
def _restored(states: dict[torch.Generator, torch.Tensor]) -> Iterator[None]:
    with _generators, contextlib.ExitStack() as undo:
        undo.callback(setattr, this_thread, "is_recomputing", this_thread.is_recomputing)
        this_thread.is_recomputing = True
        for generator, state in states.items():
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield
