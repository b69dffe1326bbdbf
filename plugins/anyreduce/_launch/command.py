"""Turns what follows `anyreduce run` into a command, and without -n becomes that command."""

import contextlib
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from anyreduce._errors import OptionError
from anyreduce._process.child import is_alive
from anyreduce._process.job import JOB_VARIABLE

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_BATCH_SUFFIXES = (".bat", ".cmd")
_SHELLS = {".sh": "bash", ".ps1": "powershell -File"}
_SPECIAL_TO_CMD = re.compile(r"[\s&|<>^()]|^$")


def is_python_script(name: str) -> bool:
    """Whether `name` is a file or a folder for this Python to run."""
    path = Path(name)
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.exists() or path.suffix.lower() in (*_BATCH_SUFFIXES, *_SHELLS):
        return False
    if path.suffix.lower() in _PYTHON_SUFFIXES or not path.is_file():  # A pipe can be read once.
        return True
    with path.open("rb") as file:
        head = file.read(256)
    return b"python" in head.partition(b"\n")[0] if head.startswith(b"#!") else b"\0" not in head


def find_program(name: str) -> str:
    """Look where the shell would, and then in this environment, which may not be activated."""
    own = os.pathsep.join([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
    shell = _SHELLS.get(Path(name).suffix.lower())
    found = shutil.which(name) or shutil.which(name, path=own) or shutil.which(f"./{name}")
    if found and not (shell and sys.platform == "win32"):
        return os.path.abspath(found)
    if os.path.isfile(name):
        fix = f"use `anyreduce run {shell} {name}`" if shell else "name the program that runs it"
        raise OptionError(f"{name} is neither a Python script nor an executable, so {fix}.")
    raise OptionError(f"There is no file {name}, nor such a command on PATH. For a module, use -m.")


def cannot_start(command: Sequence[str], error: OSError) -> OptionError:
    return OptionError(
        f"Cannot start {command[0]}: {error.strerror}.\nIf it is a script, check its #! line and "
        "its line endings, or name the program that runs it."
    )


def for_popen(command: Sequence[str]) -> str | Sequence[str]:
    """Quote for cmd.exe where that runs the program. subprocess would leave a&b as two commands."""
    if sys.platform != "win32" or not command[0].lower().endswith(_BATCH_SUFFIXES):
        return command
    words = (word.replace('"', '""') for word in command)
    return " ".join(f'"{w}"' if _SPECIAL_TO_CMD.search(w) or '"' in w else w for w in words)


def become(
    command: Sequence[str], variables: Mapping[str, str], marker: str, at_end: Callable[[str], None]
) -> NoReturn:
    """Replace this process, so that signals and endings are the command's own. Windows cannot.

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
