"""Placeholders for the rest of torch.distributed, which libraries import and then never use.

Code that checks for a name, by try or hasattr, is told that it is missing, as without us.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType
from typing import Any, NoReturn

from anyreduce._errors import BackendError
from anyreduce._intercept.callers import (
    is_ours_or_torchs,
    module_of,
    outside_importlib,
    statement_in,
)

_incomplete: set[str] = set()  # The submodules that have failed, and are imported all the same.


class Placeholder(type):
    """A class that serves for annotations, isinstance() and subclassing, and raises if called."""

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise BackendError(_missing(f"{cls.__module__}.{cls.__qualname__}"))

    def __getattr__(cls, name: str) -> "Placeholder":  # Such as a member of an enum.
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder(cls.__module__, f"{cls.__qualname__}.{name}")


class SubmoduleFinder:
    """Lets other people's code import a submodule of torch.distributed that fails half-way."""

    def __init__(self, complete: Callable[[ModuleType], None]) -> None:
        self._complete = complete

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith("torch.distributed."):
            return None
        if _copes(outside_importlib(sys._getframe(1))):
            if any(name.startswith(f"{parent}.") for parent in _incomplete):
                raise ModuleNotFoundError(_missing(name), name=name)  # As its parent would have.
            return None
        spec, complete = PathFinder.find_spec(name, path), self._complete

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                try:
                    super().exec_module(module)
                except (ImportError, AttributeError, RuntimeError):
                    _incomplete.add(name)
                    complete(module)

        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = Loader(name, spec.loader.path)
        return spec


def look_up(module: ModuleType, name: str, frame: FrameType) -> Any:
    """Return a placeholder for the code in `frame`, or raise what it would get without us."""
    message = _missing(f"{module.__name__}.{name}")
    if name.startswith("__") or statement_in(frame, name).probes:
        raise AttributeError(message)
    is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", []))
    if _copes(frame):
        # Without us, such code would have stopped sooner, at the import of an incomplete module.
        got_further = _incomplete and module_of(frame).startswith("torch.distributed.")
        is_import = module.__name__ in _incomplete or (got_further and not is_submodule)
        raise (ModuleNotFoundError if is_import else AttributeError)(message)
    if is_submodule:
        raise AttributeError(message)  # `from` then imports that submodule.
    return _placeholder(module.__name__, name)


def _copes(frame: FrameType) -> bool:
    return is_ours_or_torchs(frame) or statement_in(frame).probes or statement_in(frame).in_try


@functools.cache
def _placeholder(module: str, name: str) -> Placeholder:
    return Placeholder(name, (), {"__module__": module})


def _missing(name: str) -> str:
    return (
        f"{name} is missing: this torch was built without torch.distributed. anyreduce "
        "stands in only for the queries, a group of one, its collectives, DistributedSampler and "
        "DistributedDataParallel.\nTurn off the feature that needs more, or install a torch that "
        "has torch.distributed."
    )
