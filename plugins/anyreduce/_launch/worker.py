"""The main function of a rank that `run_ranks` starts, and its files for the parent."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyreduce._errors import OptionError
from anyreduce._group import current_group, lifetime_of
from anyreduce._log import log, print_to_stderr, summarize
from anyreduce._process.child import is_alive
from anyreduce._process.shutdown import exit_after_grace, handling_an_error
from anyreduce._process.supervisor import is_secondary
from anyreduce._process.timeouts import POLL_INTERVAL


class RankContext:
    """A job's private folder, through which parent and ranks talk. A file has no size limit."""

    def __init__(self, folder: Path, parent: int) -> None:
        self.folder, self.parent = folder, parent
        self.function = folder / "function"
        self.stop, self.interrupt = folder / "stop", folder / "interrupt"

    def result(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def failure(self, rank: int) -> Path:
        return self.folder / f"failure-{rank}"


class ErrorRecord(NamedTuple):
    """A rank's exception, in a form that the parent can read even if it cannot unpickle that."""

    when: float
    secondary: bool
    traceback: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "ErrorRecord":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        return cls(time.time(), is_secondary(error), text, pickled)


def run_rank(
    context: RankContext, rank: int, function: Callable[[int], object], variables: Mapping[str, str]
) -> None:
    os.environ.update(variables)
    threading.Thread(target=_exit_with_parent, args=(context,), daemon=True).start()
    try:
        _write_result(context.result(rank), _call(function, rank))
    except BaseException as error:
        record = ErrorRecord.of(error)
        try:
            _write(context.failure(rank), record)
        except OSError:  # No descriptor or no disk is left, or the folder went with the parent.
            print_to_stderr(record.traceback)
        _leave_group(error)
        sys.exit(1)
    _leave_group(None)


def _call(function: Callable[[int], object], rank: int) -> object:
    try:
        return function(rank)
    except SystemExit as leaving:
        # Scripts end the other ranks like this, and go on to save on rank 0.
        if rank and type(leaving) is SystemExit and not leaving.code:
            return None
        raise


def read_outcome(path: Path) -> Any:
    with path.open("rb") as file:
        return torch.load(file, weights_only=False)


def _write_result(path: Path, result: object) -> None:
    try:
        _write(path, result)
    except OSError:
        raise
    except Exception as error:
        raise OptionError(
            f"A rank's result cannot be sent back: {summarize(error)}\n"
            "Return plain data, such as model.module.state_dict()."
        ) from error


def _write(path: Path, outcome: object) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save(outcome, file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    draft.replace(path)


def _leave_group(cause: BaseException | None) -> None:
    """Leave now, since a forked rank runs no exit handlers."""
    if group := current_group():
        lifetime_of(group).leave(cause)


def _exit_with_parent(context: RankContext) -> None:
    while (alive := is_alive(context.parent)) and not context.stop.exists():
        time.sleep(POLL_INTERVAL)
    if not alive:
        shutil.rmtree(context.folder, ignore_errors=True)
        log.warning("anyreduce: the process that started this rank is gone.")
    # Ctrl-C in a terminal has reached this process already, and a second would cut its cleanup.
    if (not alive or context.interrupt.exists()) and not handling_an_error():
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    exit_after_grace("Its job has been stopped.", threading.Event())
