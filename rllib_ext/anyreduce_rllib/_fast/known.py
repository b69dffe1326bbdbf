"""Tells the code that a fast path may stand in for from the user's."""

import functools
from types import FunctionType
from typing import Any

from torch import nn

from anyreduce_rllib._stored_state import own_class

HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def is_stock(thing: object, *methods: str) -> bool:
    """Whether this class or instance, and these of its methods, have no code of the user's."""
    kind = thing if isinstance(thing, type) else type(thing)
    return _is_known_class(kind) and all(
        _is_known_function(getattr(thing, each)) for each in methods
    )


def is_stock_layer(layer: nn.Module) -> bool:
    """RLlib's own layers do their work in `_forward`."""
    return is_stock(layer, "forward", *["_forward"] * hasattr(layer, "_forward"))


def is_overridden(learner_class: type, *methods: str) -> bool:
    """Whether the user has a version of one of these, in any base of the class."""
    return not all(
        _is_known_module(kind.__module__) and _is_known_function(vars(kind)[name])
        for kind in own_class(learner_class).__mro__
        for name in vars(kind).keys() & methods
    )


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Return torch's own dicts of the hooks that a pass through `module` would call."""
    everywhere = [getattr(nn.modules.module, f"_global_{kind}") for kind in HOOKS]
    return everywhere + [vars(each)[f"_{kind}"] for each in module.modules() for kind in HOOKS]


def _is_known_function(function: Any) -> bool:
    """It goes by the globals, since a wrapper copies the `__module__` of what it wraps."""
    function = getattr(function, "__func__", function)
    if type(function) is not FunctionType or not _is_known_module(
        function.__globals__.get("__name__", "")
    ):
        return False
    return not hasattr(function, "__wrapped__") or _is_known_function(function.__wrapped__)


@functools.lru_cache
def _is_known_class(kind: type) -> bool:
    """RLlib makes subclasses of a user's distribution, under its own module's name."""
    return all(_is_known_module(each.__module__) for each in kind.__mro__)


def _is_known_module(name: str) -> bool:
    if name.startswith("ray."):
        return name.startswith("ray.rllib.") and not name.startswith("ray.rllib.examples.")
    return name.partition(".")[0] in ("anyreduce", "anyreduce_rllib", "torch", "abc", "builtins")
