"""What every starter of child processes needs. It imports no torch."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import psutil

# As `python -m`, but no file in the current folder can shadow a module of ours or of torch's.
# PYTHONSAFEPATH would not do: Python 3.10 lacks it, and the user's own children would inherit it.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
# Drivers and NCCL write to the same stream.
_MARKER = "anyreduce-report: "


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-c", _RUN_MODULE, module, *map(str, arguments)]


def module_environment() -> dict[str, str]:
    """For a child that must find the same packages as this process, which may have added some."""
    path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    # Last, for an anyreduce that was found only in the current folder.
    path.append(str(Path(__file__).parents[1]))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def report_to_parent(value: object) -> None:
    print(f"\n{_MARKER}{json.dumps(value)}", flush=True)


def read_report(line: str) -> Any:
    """What a child reported in this line of its output, or None."""
    if not line.startswith(_MARKER):
        return None
    return json.JSONDecoder().raw_decode(line.removeprefix(_MARKER))[0]


def is_alive(process: int | psutil.Process) -> bool:
    """Unlike an id, a psutil.Process is not mistaken for a later one."""
    try:
        known = psutil.Process(process) if isinstance(process, int) else process
        return bool(known.is_running() and known.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def kill_tree(pid: int) -> None:
    # In a virtual environment on Windows, python.exe is a launcher with the real one beneath.
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def describe_exit(code: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code:#x}" if code > 255 else f"exit code {code}"
