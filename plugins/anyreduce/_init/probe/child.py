"""One probe process, as its parent sees it."""

import contextlib
import dataclasses
import json
import subprocess
import threading
from collections.abc import Mapping

from anyreduce._process.child import (
    describe_exit,
    kill_tree,
    module_command,
    module_environment,
    read_report,
)

STARTING, READY, PASSED, FAILED = "starting", "ready", "passed", "failed"
# Gloo as a script's own call gets it: with no help in finding an address, and given GPU tensors.
STOCK_GLOO = "stock gloo"


@dataclasses.dataclass(frozen=True)
class Job:
    backend: str
    device: str
    rank: int
    world_size: int
    address: str  # Of rank 0.
    local: bool
    timeout: float
    reduction: str  # Only shm has a choice.


class Child:
    def __init__(self, job: Job, variables: Mapping[str, str] | None = None) -> None:
        self.status = (STARTING, "")
        # A module, so that the user's script is not imported again.
        self._process = subprocess.Popen(
            module_command("anyreduce._init.probe", json.dumps(dataclasses.asdict(job))),
            env={**module_environment(), **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def begin(self, config: str) -> None:
        """`config` is what the child of rank 0 said when it was ready."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # The reader reports a child that has died.
            self._process.stdin.write(f"{config}\n".encode())

    def close(self) -> None:
        assert self._process.stdin
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self._process.stdin.close()
        self._reader.join(timeout=5)  # A process that is stuck in a driver can take longer to die.

    def _read(self) -> None:
        assert self._process.stdout
        last_words = ""
        with self._process.stdout as output:
            for raw in output:
                line = raw.decode(errors="replace").strip()
                if report := read_report(line):
                    self.status = tuple(report)
                elif line:
                    last_words = f", after printing: {line[:200]}"
        code = self._process.wait()
        if self.status[0] in (STARTING, READY):
            self.status = (FAILED, f"crashed with {describe_exit(code)}{last_words}")
