"""Starts the ranks, waits for them, and raises the first cause if one fails."""

import contextlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from anyreduce._errors import AnyReduceError, CollectiveError
from anyreduce._launch.children import Child, Interpreter, Multiprocess
from anyreduce._launch.pickling import pack
from anyreduce._launch.worker import Failure, RankContext, read_outcome, run_rank
from anyreduce._log import LOOK_IN_ITS_OUTPUT
from anyreduce._process.child import describe_exit
from anyreduce._process.shutdown import CLEANUP_GRACE, GRACE
from anyreduce._rendezvous.deadline import POLL_INTERVAL

T = TypeVar("T")


class RankTraceback(Exception):
    """Shown as the cause of an error that a rank raised."""


def run_ranks(
    function: Callable[[int], T],
    variables: Sequence[Mapping[str, str]],
    start_method: str | None = None,
) -> list[T]:
    """Call `function(rank)` in a child for each set of `variables`, and return the results.

    `start_method` is one of multiprocessing's. Without one, each rank is a fresh interpreter that
    gets `function` by value, which needs neither fork nor a script to import.
    """
    with contextlib.ExitStack() as cleanup:
        scratch = tempfile.TemporaryDirectory(prefix="anyreduce-", ignore_cleanup_errors=True)
        context = RankContext(Path(cleanup.enter_context(scratch)), os.getpid())
        if start_method is None:
            pack(function, context.parcel)
        children: list[Child] = []
        for rank, own in enumerate(variables):
            if start_method is None:
                arguments = [str(context.folder), str(context.parent), str(rank)]
                children.append(Interpreter("anyreduce._launch", arguments, own))
            else:
                children.append(Multiprocess(start_method, run_rank, context, rank, function, own))
            cleanup.callback(children[-1].close)
        _supervise(children, context)
        return [read_outcome(context.result(rank)) for rank in range(len(children))]


def _supervise(children: Sequence[Child], context: RankContext) -> None:
    try:
        while True:
            codes = [child.exit_code for child in children]
            if error := _first_cause(codes, context):
                raise error
            if None not in codes:
                return
            time.sleep(POLL_INTERVAL / 2)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            context.interrupt.touch()
        context.stop.touch()
        # The ranks end themselves. This is for one that is frozen, or that holds the GIL.
        deadline = time.monotonic() + CLEANUP_GRACE + 2 * GRACE
        while any(child.exit_code is None for child in children) and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL / 2)
        raise


def _first_cause(codes: Sequence[int | None], context: RankContext) -> BaseException | None:
    failures: list[Failure] = []
    died: list[tuple[int, int]] = []
    for rank, code in enumerate(codes):
        if context.failure(rank).exists():
            failures.append(read_outcome(context.failure(rank)))
        elif code is not None and not context.result(rank).exists():
            died.append((rank, code))
    first = min(failures, key=lambda f: (f.may_follow_from_another, f.when), default=None)
    if first and not first.may_follow_from_another:
        return _rebuild(first)
    for rank, code in died:
        return CollectiveError(
            f"Lost rank {rank}: it ended with {describe_exit(code)}.\n{LOOK_IN_ITS_OUTPUT}"
        )
    # Peers learn of a death a moment before its parent can.
    return _rebuild(first) if first and codes[first.rank] is not None else None


def _rebuild(failure: Failure) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(failure.pickled_error)
    except Exception:
        error = AnyReduceError(f"Rank {failure.rank} raised {failure.traceback.splitlines()[-1]}")
    if isinstance(error, SystemExit):  # Here it would end the parent without a word.
        kind = type(error).__name__
        error = CollectiveError(f"Lost rank {failure.rank}: it exited early, by {kind}.")
    error.__cause__ = RankTraceback(f"on rank {failure.rank}\n\n{failure.traceback}")
    return error
