"""What runs in each rank that we start: the function, and a watch on the parent."""

import contextlib
import dataclasses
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
from typing import Any

import torch

from anyreduce._errors import CollectiveError, OptionError
from anyreduce._group import current_group, membership_of
from anyreduce._log import log, summarize
from anyreduce._process.child import is_alive
from anyreduce._process.shutdown import exit_after_grace, handling_an_error
from anyreduce._rendezvous.deadline import POLL_INTERVAL


@dataclasses.dataclass(frozen=True)
class RankContext:
    """The private folder through which the parent and its ranks talk. A file has no size limit."""

    folder: Path
    parent: int

    @property
    def parcel(self) -> Path:
        return self.folder / "parcel"

    @property
    def stop(self) -> Path:
        return self.folder / "stop"

    @property
    def interrupt(self) -> Path:
        return self.folder / "interrupt"

    def result(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def failure(self, rank: int) -> Path:
        return self.folder / f"failure-{rank}"


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int
    when: float
    may_follow_from_another: bool
    traceback: str
    pickled_error: bytes

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        return cls(rank, time.time(), isinstance(error, CollectiveError), text, pickled)


def run_rank(
    context: RankContext, rank: int, function: Callable[[int], object], variables: Mapping[str, str]
) -> None:
    os.environ.update(variables)
    threading.Thread(target=_watch_parent, args=(context,), daemon=True).start()
    try:
        _hand_back(context.result(rank), _call(function, rank))
    except BaseException as error:
        with contextlib.suppress(OSError):  # The folder goes with the parent.
            _write(context.failure(rank), Failure.of(error, rank))
        _leave_group(error)
        sys.exit(1)
    _leave_group(None)


def _call(function: Callable[[int], object], rank: int) -> object:
    try:
        return function(rank)
    except SystemExit as leaving:
        # Scripts send the other ranks home like this, and go on to save on rank 0.
        if rank and type(leaving) is SystemExit and not leaving.code:
            return None
        raise


def read_outcome(path: Path) -> Any:
    with path.open("rb") as file:
        return torch.load(file, weights_only=False)


def _hand_back(path: Path, result: object) -> None:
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
    """A forked rank runs no exit handlers."""
    if group := current_group():
        membership_of(group).leave(cause)


def _watch_parent(context: RankContext) -> None:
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
