"""Ends a rank whose job is over, also when its main thread is stuck in NCCL or in a long step."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from typing import TypeGuard

from anyreduce._log import print_to_stderr
from anyreduce._process.timeouts import CLEANUP_GRACE, GRACE


def exit_after_grace(reason: str, cancelled: threading.Event) -> None:
    """End this process, unless `cancelled` is set in time. Call it from a daemon thread."""
    started = time.monotonic()
    while not cancelled.wait(GRACE):
        if handling_an_error() and time.monotonic() - started < CLEANUP_GRACE:
            continue
        print_to_stderr(f"anyreduce: ending this process. {reason}")
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        for worker in multiprocessing.active_children():  # Those of a DataLoader.
            worker.terminate()
        os._exit(1)


def handling_an_error() -> bool:
    """Whether the main thread is in an `except` block, or in a `finally` on its way to one."""
    handled: object = sys._current_exceptions().get(threading.main_thread().ident or 0)
    return (handled[1] if isinstance(handled, tuple) else handled) is not None


def is_failure(error: object) -> TypeGuard[BaseException]:
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, Exception | KeyboardInterrupt) and not isinstance(error, StopIteration)


def uncaught_error() -> BaseException | None:
    """In an exit handler, return the exception that is ending the program."""
    error: BaseException | None = getattr(sys, "last_value", None)
    # pytest, and C code that prints an error and carries on, leave theirs there too.
    reached_the_top = error and error.__traceback__ and not error.__traceback__.tb_frame.f_back
    return error if reached_the_top else None
