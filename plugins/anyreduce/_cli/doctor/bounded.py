"""Runs a program that may hang or crash, as anything that touches a broken driver may."""

import contextlib
import subprocess
import threading
from collections.abc import Sequence
from typing import NamedTuple

from anyreduce._process.child import describe_exit, kill_tree, module_environment


class Outcome(NamedTuple):
    lines: list[str]
    failure: str | None


def run_bounded(command: Sequence[str], timeout: float, cwd: str | None = None) -> Outcome:
    try:
        process = subprocess.Popen(
            command,
            env={**module_environment(), "PYTHONIOENCODING": "utf-8"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        return Outcome([], f"could not be started ({error.strerror})")
    lines: list[str] = []

    def read() -> None:
        assert process.stdout
        with process.stdout as output:
            for line in filter(None, map(str.strip, output)):
                lines.append(line)

    # Not subprocess.run(): after its timeout, that waits for a process that cannot be killed.
    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        code = process.wait(timeout)
        failure = f"ended with {describe_exit(code)}" if code else None
    except subprocess.TimeoutExpired:
        failure = f"hung for {timeout:g} s"
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    reader.join(timeout=1)
    return Outcome(list(lines), failure)
