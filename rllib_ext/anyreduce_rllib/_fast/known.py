"""Tells the code that a fast path may stand in for from the user's."""

import functools
from types import FunctionType
from typing import Any

from torch import nn

from anyreduce_rllib._stored_state import own_class

HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def is_stock(thing: object, *methods: str) -> bool:
    """Whether this class or instance, and these of its methods, have no code of the user's."""
    functions = [getattr(each := getattr(thing, name), "__func__", each) for name in methods]
    # A wrapper may have copied the `__module__` of what it wraps.
    homes = [
        each.__globals__["__name__"] if type(each) is FunctionType else "" for each in functions
    ]
    kind = thing if isinstance(thing, type) else type(thing)
    return all(map(_is_known_module, (kind.__module__, *homes)))


def is_overridden(learner_class: type, *methods: str) -> bool:
    """Whether the user has a version of one of these, in any base of the class."""
    defined = ((kind, vars(kind).keys() & methods) for kind in own_class(learner_class).__mro__)
    return not all(is_stock(kind, *names) for kind, names in defined if names)


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    """Return torch's own dicts of the hooks that a pass through `module` would call."""
    everywhere = [getattr(nn.modules.module, f"_global_{kind}") for kind in HOOKS]
    return everywhere + [vars(each)[f"_{kind}"] for each in module.modules() for kind in HOOKS]


@functools.cache
def _is_known_module(name: str) -> bool:
    if name.startswith("ray."):
        return name.startswith("ray.rllib.") and not name.startswith("ray.rllib.examples.")
    return name.partition(".")[0] in ("anyreduce", "anyreduce_rllib", "torch")
