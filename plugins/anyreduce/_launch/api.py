"""anyreduce.launch(), and the adapters' way to call a function in a process for each rank."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

from anyreduce._devices.placement import one_rank_per_gpu
from anyreduce._errors import AnyReduceError, CollectiveError, OptionError
from anyreduce._launch.pickling import save_function
from anyreduce._launch.worker import ErrorRecord, RankContext, read_outcome, run_rank
from anyreduce._log import LOOK_IN_ITS_OUTPUT
from anyreduce._options import parse_rank_count, refuse_unknown
from anyreduce._process.child import (
    ChildProcess,
    MultiprocessingChild,
    describe_exit,
    module_command,
)
from anyreduce._process.job import EXITED, EXITS_VARIABLE, mark
from anyreduce._process.supervisor import Failure, Supervisor
from anyreduce._process.timeouts import CLEANUP_GRACE, FUNCTION_CAUSE_TIMEOUT, GRACE
from anyreduce._rendezvous.environment import variables_for_ranks

T = TypeVar("T")


def launch(
    function: Callable[..., T],
    nprocs: int | Literal["auto"] = "auto",
    args: Sequence[Any] = (),
    **unknown: object,
) -> list[T]:
    """Call `function(*args)` in a fresh process for each rank, and return the results in order.

    Inside, `anyreduce.init()` gives each rank its device and its group. A trainer that opens its
    own group is served, as under `anyreduce run`. If a rank raises, all are stopped, and its
    exception is raised here with its traceback as the cause.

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
    return run_ranks(call, variables_for_ranks(ranks), served=True)


def _imported_by_the_script() -> list[str]:
    """List the script's modules. Some only register an environment, or a Lightning strategy."""
    values = list(vars(sys.modules["__main__"]).values())
    return [value.__name__ for value in values if isinstance(value, ModuleType)]


def _call(modules: list[str], function: Callable[..., T], args: Sequence[Any], rank: int) -> T:
    for name in modules:
        with contextlib.suppress(ImportError):  # One that was made by hand has no file.
            importlib.import_module(name)
    return function(*args)


class RankTraceback(Exception):
    """Shown as the cause of an error that a rank raised."""


def run_ranks(
    function: Callable[[int], T],
    variables: Sequence[Mapping[str, str]],
    start_method: str | None = None,
    served: bool = False,
) -> list[T]:
    """Call `function(rank)` in a child for each set of `variables`, and return the results.

    `start_method` is one of multiprocessing's. Without one, each rank is a fresh interpreter that
    gets `function` by value, which needs neither fork nor a script to import. Such ranks can be
    `served`, as under `anyreduce run`.
    """
    # By name, since the hook lies above this layer, and must start before a rank imports torch.
    main = ["anyreduce._intercept", "-m"] * served + ["anyreduce._launch"]
    with (
        tempfile.TemporaryDirectory(prefix="anyreduce-", ignore_cleanup_errors=True) as folder,
        Supervisor[ChildProcess | MultiprocessingChild]() as supervisor,
    ):
        context = RankContext(Path(folder), os.getpid())
        if start_method is None:
            save_function(function, context.function)
        for rank, given in enumerate(variables):
            own = {**given, EXITS_VARIABLE: folder}
            command = module_command(main[0], *main[1:], folder, context.parent, rank)
            supervisor.children.append(
                MultiprocessingChild(start_method, run_rank, context, rank, function, own)
                if start_method
                else ChildProcess(command, {"PYTHONUNBUFFERED": "1", **own}, "relay")
            )
        try:
            failure_of = functools.partial(_failure_of, context)
            if failure := supervisor.wait_for_failure(failure_of, FUNCTION_CAUSE_TIMEOUT):
                raise failure.error
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                context.interrupt.touch()
            context.stop.touch()
            # The ranks end themselves. The limit is for one that is frozen, or holds the GIL.
            supervisor.wait(CLEANUP_GRACE + 2 * GRACE)
            raise
        return [read_outcome(context.result(rank)) for rank in range(len(variables))]


def _failure_of(context: RankContext, rank: int, code: int | None) -> Failure | None:
    if context.failure(rank).exists():
        record: ErrorRecord = read_outcome(context.failure(rank))
        return Failure(rank, _rebuild(record, rank), record.secondary, record.when)
    if code is None:
        return None
    if context.result(rank).exists():
        mark(context.folder, EXITED, rank)
        return None
    message = f"Lost rank {rank}: it ended with {describe_exit(code)}.\n{LOOK_IN_ITS_OUTPUT}"
    return Failure(rank, CollectiveError(message))


def _rebuild(record: ErrorRecord, rank: int) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(record.pickled)
    except Exception:
        error = AnyReduceError(f"Rank {rank} raised {record.traceback.splitlines()[-1]}")
    if isinstance(error, SystemExit):  # Here it would end the parent without a word.
        error = CollectiveError(f"Lost rank {rank}: it exited early, by {type(error).__name__}.")
    error.__cause__ = RankTraceback(f"on rank {rank}\n\n{record.traceback}")
    return error
