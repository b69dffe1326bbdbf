"""Carries a function to a fresh interpreter, with whatever it uses from a notebook's cells."""

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch

from anyreduce._errors import OptionError
from anyreduce._messages import summarize


class UnsendableError(OptionError):
    """Something that the ranks need cannot be pickled."""


def pack(function: Callable[[int], object], path: Path) -> None:
    with path.open("wb") as file:
        pickle.dump((sys.argv, _torch_settings()), file)
        pickler = _Pickler(file)
        try:
            pickler.dump(function)
        except OSError:
            raise
        except Exception as error:
            raise UnsendableError(
                f"Something that the ranks need cannot be sent to them: {summarize(error)}\n"
                "Make open files, locks and generators inside the code that each rank runs."
            ) from error
        pickler.dump(list(pickler.from_main))


def call_packed(path: Path, rank: int) -> object:
    with path.open("rb") as file:
        sys.argv, settings = pickle.load(file)
        for apply in settings:
            apply()
        unpickler = pickle.Unpickler(file)
        function, from_main = unpickler.load(), unpickler.load()
    # So that plain pickle finds them by name: in a checkpoint, or in a result.
    vars(sys.modules["__main__"]).update({thing.__name__: thing for thing in from_main})
    # So that a DataLoader's workers get them too, where those are spawned.
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]
    return function(rank)


def _torch_settings() -> list[Callable[[], None]]:
    """Those that change results, and that a forked rank would have inherited."""
    settings: list[Callable[[], None]] = [
        functools.partial(torch.set_default_dtype, torch.get_default_dtype()),
        functools.partial(_set_cudnn, torch.backends.cudnn.deterministic),
    ]
    with contextlib.suppress(RuntimeError):  # Unreadable once torch's newer TF32 flags are set.
        precision = torch.get_float32_matmul_precision()
        settings.append(functools.partial(torch.set_float32_matmul_precision, precision))
    return settings


def _set_cudnn(deterministic: bool) -> None:
    torch.backends.cudnn.deterministic = deterministic


def _is_from_main(thing: object) -> bool:
    return isinstance(thing, type | types.FunctionType) and thing.__module__ == "__main__"


def _by_value(pickler: object, thing: object) -> Any:
    return (pickle.loads, (cloudpickle.dumps(thing),)) if _is_from_main(thing) else NotImplemented


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.from_main: list[Any] = []

    def reducer_override(self, thing: Any) -> Any:
        # Not one that a later cell has replaced.
        if _is_from_main(thing) and getattr(sys.modules["__main__"], thing.__name__, None) is thing:
            self.from_main.append(thing)
        return super().reducer_override(thing)
