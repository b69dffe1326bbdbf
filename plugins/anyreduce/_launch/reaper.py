"""A process that outlasts the launcher, however that ends, and then ends the rest of the job."""

import contextlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from anyreduce._launch.job import JOB_VARIABLE
from anyreduce._process.child import is_alive, module_command, module_environment
from anyreduce._process.shutdown import GRACE

# A process that is stuck in a driver cannot be killed at all.
_GIVE_UP_AFTER = 30.0


class Reaper:
    """The launcher's handle."""

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            module_command("anyreduce._launch.reaper", folder),
            env=module_environment(),
            stdin=subprocess.PIPE,
            bufsize=0,
            # Out of the reach of Ctrl-C, and of a signal to the launcher's process group.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def watch(self, pid: int) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{pid}\n".encode())

    def close(self) -> None:
        self._process.communicate()


def _main(folder: str) -> None:
    # A rank is followed by id too, since setproctitle overwrites a process's variables.
    known = set()
    for line in sys.stdin:
        with contextlib.suppress(psutil.Error):
            known.add(psutil.Process(int(line)))
    started, asked = time.monotonic(), set()
    while (known := _members(folder, known)) and time.monotonic() - started < _GIVE_UP_AFTER:
        for process in known:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() - started > GRACE:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)


def _members(folder: str, known: Iterable[psutil.Process]) -> set[psutil.Process]:
    """The job's live processes. An orphan, or a daemon, is found by the mark that it inherited."""
    found = set(known)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(JOB_VARIABLE) == folder:
                found.add(process)
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return set(filter(is_alive, found))


if __name__ == "__main__":
    _main(sys.argv[1])
