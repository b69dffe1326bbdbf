"""`anyreduce run` without -n: becomes the command, so that signals and endings are its own."""

import contextlib
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from anyreduce._launch.command import cannot_start
from anyreduce._launch.job import JOB_VARIABLE
from anyreduce._process.child import is_alive


def become(
    command: Sequence[str], variables: Mapping[str, str], marker: str, at_end: Callable[[str], None]
) -> NoReturn:
    """Replace this process, which Windows cannot.

    `at_end` is given the job's folder, in another process, once the command has ended or has
    left the file `marker` there.
    """
    folder = tempfile.mkdtemp(prefix="anyreduce-")
    _start_watcher(Path(folder, marker), at_end)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would `command`.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], list(command), {**os.environ, **variables, JOB_VARIABLE: folder})
    except OSError as error:
        Path(folder, marker).touch()
        raise cannot_start(command, error) from error


def _start_watcher(marker: Path, at_end: Callable[[str], None]) -> None:
    command, started = psutil.Process(), time.monotonic()
    if child := os.fork():
        with contextlib.suppress(ChildProcessError):  # Where SIGCHLD is ignored.
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():  # Twice, so that the command has no child that it did not start.
            os.closerange(0, 2)  # All but stderr, or a reader would wait for this process too.
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            while not marker.exists() and is_alive(command):
                time.sleep(min((time.monotonic() - started) / 100, 0.2))
            at_end(str(marker.parent))
            shutil.rmtree(marker.parent)
    finally:
        os._exit(0)
