"""Pickles a function for a fresh interpreter, with whatever it uses from a notebook's cells."""

import contextlib
import functools
import importlib
import io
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
from anyreduce._log import summarize
from anyreduce._patch import replace


def save_function(function: Callable[[int], object], path: Path) -> None:
    _header(path).write_bytes(pickle.dumps((sys.argv, sys.path)))
    with path.open("wb") as file:
        try:
            _dump((_torch_settings(), function), file)
        except OSError:
            raise
        except Exception as error:
            raise OptionError(
                f"Something that the ranks need cannot be sent to them: {summarize(error)}\n"
                "Make open files, locks and generators inside the code that each rank runs."
            ) from error


def call_saved(path: Path, rank: int) -> object:
    # First, since unpacking imports the user's modules, which may parse the command line.
    sys.argv, sys.path[:] = pickle.loads(_header(path).read_bytes())
    with path.open("rb") as file:
        settings, function = _load(file)
    for apply in settings:
        apply()
    # So that a DataLoader's workers get the cells' classes too, where they are spawned.
    replace(ForkingPickler, "reducer_override", _by_value, must_exist=False)
    return function(rank)


def _header(path: Path) -> Path:
    return path.with_suffix(".header")


def _dump(value: object, file: IO[bytes]) -> None:
    from_main: list[tuple[Any, str, bool]] = []  # Filled while `value` is written, just before it.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:
                return importlib.import_module, (thing.__name__,)  # Such as torch.backends.
            if _is_from_main(thing):
                # One that a later cell has replaced must not take its name.
                named = getattr(sys.modules["__main__"], thing.__name__, None) is thing
                from_main.append((thing, thing.__qualname__, named))
            return super().reducer_override(thing)

    # Plain pickle would write a tensor's whole storage once for each view of it.
    module: Any = types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    torch.save((value, from_main), file, module, pickle.HIGHEST_PROTOCOL)


def _load(file: IO[bytes]) -> Any:
    value, from_main = torch.load(file, weights_only=False)
    # So that plain pickle finds them by name: in a checkpoint, or in a result.
    for thing, qualified_name, named in from_main:
        thing.__qualname__ = qualified_name
        if named:
            setattr(sys.modules["__main__"], thing.__name__, thing)
    return value


def _by_value(pickler: object, thing: object) -> Any:
    if not _is_from_main(thing):
        return NotImplemented
    _dump(thing, data := io.BytesIO())
    return _load, (io.BytesIO(data.getvalue()),)


def _is_from_main(thing: object) -> bool:
    return isinstance(thing, type | types.FunctionType) and thing.__module__ == "__main__"


def _torch_settings() -> list[Callable[[], None]]:
    """Return calls that restore the settings which change results, as a fork would have."""
    cudnn = torch.backends.cudnn
    settings: list[Callable[[], None]] = [
        functools.partial(torch.set_default_dtype, torch.get_default_dtype()),
        functools.partial(setattr, cudnn, "deterministic", cudnn.deterministic),
    ]
    with contextlib.suppress(RuntimeError):  # Unreadable once torch's newer TF32 flags are set.
        precision = torch.get_float32_matmul_precision()
        settings.append(functools.partial(torch.set_float32_matmul_precision, precision))
        settings.append(functools.partial(setattr, cudnn, "allow_tf32", cudnn.allow_tf32))
    return settings
