"""A process that outlasts the launcher, however that ends, and ends a job that was cut short."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterable

import psutil

from anyreduce._process.child import ChildProcess, is_alive, module_command
from anyreduce._process.job import JOB_VARIABLE
from anyreduce._process.timeouts import GRACE, POLL_INTERVAL, STOP_TIMEOUT, polling

SPARE_THE_REST = "spare"


def start_reaper(folder: str) -> ChildProcess:
    """Start the reaper. Write each rank's process id to it, and SPARE_THE_REST after a clean end.

    It acts when its input ends.
    """
    return ChildProcess(
        module_command("anyreduce._launch.reaper", folder),
        stdin=subprocess.PIPE,
        # Out of the reach of Ctrl-C, and of a signal to the launcher's process group.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _main(folder: str) -> None:
    # A rank is followed by id too, since setproctitle overwrites a process's variables.
    known = set()
    for line in sys.stdin:
        if line.strip() == SPARE_THE_REST:
            return
        with contextlib.suppress(psutil.Error):
            known.add(psutil.Process(int(line)))
    asked = set()
    for waited in polling(STOP_TIMEOUT, POLL_INTERVAL):
        if not (known := _members(folder, known)):
            return
        for process in known:
            with contextlib.suppress(psutil.Error):
                if waited > GRACE:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()


def _members(folder: str, known: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return the job's live processes. An orphan or a daemon is found by JOB_VARIABLE."""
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
    shutil.rmtree(sys.argv[1], ignore_errors=True)
