"""Keeps torch.compile out of code that talks to other ranks."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import TypeVar

import wrapt

Class = TypeVar("Class", bound=type)


def never_compiled(*names: str) -> Callable[[Class], Class]:
    """Decorate a class, so that these methods, or else all of them, always run as Python.

    torch.compiler.disable() would import the compiler, which takes seconds. This waits until the
    program imports it.
    """

    def decorate(cls: Class) -> Class:
        def disable(dynamo: ModuleType) -> None:
            for name, method in list(vars(cls).items()):
                chosen = name in names if names else not name.startswith("__")
                if chosen and isinstance(method, FunctionType):
                    setattr(cls, name, dynamo.disable(method))

        wrapt.register_post_import_hook(disable, "torch._dynamo")
        return cls

    return decorate
