"""anyreduce.launch()."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Literal, TypeVar

from anyreduce._devices.placement import one_rank_per_gpu
from anyreduce._errors import OptionError
from anyreduce._launch.function import run_ranks
from anyreduce._options import parse_rank_count, refuse_unknown
from anyreduce._rendezvous.environment import variables_for_ranks

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    nprocs: int | Literal["auto"] = "auto",
    args: Sequence[Any] = (),
    **unknown: object,
) -> list[T]:
    """Call `function(*args)` in a fresh process for each rank, and return the results in order.

    Inside, `anyreduce.init()` gives each rank its device and its group. If a rank raises, all are
    stopped, and its exception is raised here with its traceback as the cause.

    Args:
        function: It may come from a notebook's cell. What it uses there goes with it, as copies.
        nprocs: The number of ranks, or "auto" for one on each GPU.
        args: The same for every rank.
    """
    refuse_unknown(unknown, ("function", "nprocs", "args"), "anyreduce.launch()")
    if not callable(function):
        raise OptionError(
            f"anyreduce.launch() needs a function, and this is a {type(function).__name__}. "
            "Write launch(train, args=(...)), and not launch(train(...))."
        )
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple, not a {type(args).__name__}. Write args=(x,).")
    ranks = parse_rank_count("nprocs", nprocs) or one_rank_per_gpu()
    call = functools.partial(_call, _imported_by_the_script(), function, args)
    return run_ranks(call, variables_for_ranks(ranks))


def _imported_by_the_script() -> list[str]:
    """List the script's modules. Some only register an environment, or a Lightning strategy."""
    values = list(vars(sys.modules["__main__"]).values())
    return [value.__name__ for value in values if isinstance(value, ModuleType)]


def _call(modules: list[str], function: Callable[..., T], args: Sequence[Any], rank: int) -> T:
    for name in modules:
        with contextlib.suppress(ImportError):  # One that was made by hand has no file.
            importlib.import_module(name)
    return function(*args)
