"""Has activation checkpointing and custom Functions work over the cards of a split model.

Stock checkpointing recomputes on autograd's threads, where our mode is off. It also restores the
random state only of its arguments' cards, so dropout on another would give wrong gradients.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from anyreduce._patch import Stock
from anyreduce._split.call import this_thread
from anyreduce._table import install_on_import
from anyreduce._torch.table import SPLIT

# Two cards' threads may recompute at once, and each sets all generators.
_one_at_a_time = threading.RLock()


@functools.cache
def patch_autograd() -> None:
    handlers: dict[str, Stock] = {
        "Function.apply": _apply,
        "CheckpointFunction.forward": _reentrant,
        "_checkpoint_without_reentrant_generator": _non_reentrant,
        "_checkpoint_without_reentrant_generator_impl": _non_reentrant_by_keyword,
        "_checkpoint_hook.__init__": _unpack_in_turn,
    }
    install_on_import(SPLIT, handlers)


def _apply(stock: Stock, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if call := this_thread.call:
        return call.apply_function(functools.partial(stock, cls), args, kwargs)
    return stock(cls, *args, **kwargs)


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


def _unpack_in_turn(stock: Stock, hooks: Any, *args: Any, **kwargs: Any) -> None:
    stock(hooks, *args, **kwargs)
    unpack = hooks.unpack_hook

    def unpack_with_lock(saved: object) -> object:
        with _one_at_a_time:
            return unpack(saved)

    hooks.unpack_hook = unpack_with_lock


def _recomputing(function: Callable[..., Any], preserve: bool) -> Callable[..., Any]:
    start = this_thread.call and this_thread.call.snapshot()
    settings = {"is_recomputing": True, "proven_calls": this_thread.proven_calls}
    generators = [torch.default_generator, *torch.cuda.default_generators] if preserve else []
    states = {each: each.get_state() for each in generators}

    def again(*args: Any, **kwargs: Any) -> Any:
        with _one_at_a_time, contextlib.ExitStack() as undo:
            for name, value in settings.items():
                undo.callback(setattr, this_thread, name, getattr(this_thread, name))
                setattr(this_thread, name, value)
            for generator, state in states.items():
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            if start:
                undo.enter_context(start.snapshot().running())
            return function(*args, **kwargs)

    return again
