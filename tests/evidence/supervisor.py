"""Runs pytest, and outlives it: after a crash or a hang, the next check gets a new one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.evidence.record import BAD, CUT_OFF, FOLDER_VARIABLE, Record

ROOT = Path(__file__).parents[2]
SOURCE_ROOTS = ("plugins", "rllib_ext", "lightning_ext")
EVENTS_VARIABLE, START_VARIABLE = "TESTS_EVIDENCE_EVENTS", "TESTS_EVIDENCE_START"
_PYTEST = "-p tests.evidence.plugin -p no:cacheprovider -m gpu -s -vv --tb=native --timeout=0"
_PYTEST += " --no-header --no-summary --continue-on-collection-errors"
# What a job's processes, and Ray's workers, have written so far.
_OUTPUTS = ("*/output-*", "ray/session_latest/logs/worker-*.err")


class Refusal(Exception):
    """No check could start."""


class Supervisor:
    def __init__(self, record: Record, arguments, seconds, limit):
        self._record, self._arguments, self._limit = record, arguments, limit
        self._end = time.monotonic() + seconds

    def run(self, first):
        """Returns the number of the first check that is left, if any is."""
        self._first = self._next = first
        while True:
            # A short name, since Ray puts sockets there.
            with tempfile.TemporaryDirectory(prefix="", ignore_cleanup_errors=True) as scratch:
                self._run_pytest(Path(scratch))
            if self._next > len(self._record.checks) or "--collect-only" in self._arguments:
                return None
            if time.monotonic() > self._end:
                return self._next

    def _run_pytest(self, scratch):
        self._running, self._since, began_at = None, time.monotonic(), self._next
        self._log_start = self._record.log.stat().st_size if self._record.log.exists() else 0
        (events := scratch / "events").touch()
        with self._record.log.open("ab") as log, events.open("rb") as reader:
            process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *_PYTEST.split(), *self._arguments],
                env=self._environment(scratch, events),
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                outcome = self._follow(process, reader)
            finally:
                _end_processes(process, events)
            for path in (path for pattern in _OUTPUTS for path in sorted(scratch.glob(pattern))):
                if self._running and (output := path.read_bytes()):
                    log.write(b"\n--- %s\n%s" % (path.name.encode(), output))
        if self._running:
            self._finish(outcome)
        elif not self._record.checks or (self._next == began_at and outcome == "timed out"):
            raise Refusal(f"No check has started. pytest said:\n{self._new_output()}")
        elif self._next == began_at and outcome == "crashed" and process.returncode not in (0, 5):
            raise Refusal(f"pytest ended before check {began_at}. It said:\n{self._new_output()}")

    def _follow(self, process, events):
        """Until pytest has ended or must. Returns what that means for a check that is running."""
        while True:
            has_ended = process.poll() is not None
            while (line := events.readline()).endswith(b"\n"):
                self._hear(**json.loads(line))
            events.seek(-len(line), os.SEEK_CUR)
            if has_ended:
                return "crashed"
            if time.monotonic() - self._since > self._limit:
                return "timed out"
            if time.monotonic() > self._end:  # One that has had a whole part will never fit.
                return "timed out" if self._next == self._first and self._running else CUT_OFF
            time.sleep(0.05)

    def _hear(self, event, check=None, **facts):
        if event == "collected":
            self._record.begin(**facts)
        elif event == "started":
            self._running, self._since, self._log_start = check, time.monotonic(), facts["offset"]
        elif event == "finished":
            self._finish(**facts)
        elif check not in (result["check"] for result in self._record.results()):  # Not imported.
            self._record.add(check, **facts)

    def _finish(self, outcome, detail="", offset=None):
        if outcome in (*BAD, CUT_OFF):
            detail = self._new_output(offset)
        self._record.add(self._running, outcome, time.monotonic() - self._since, detail)
        self._running, self._since = None, time.monotonic()
        self._next += outcome != CUT_OFF

    def _new_output(self, end=None):
        return self._record.log.read_bytes()[self._log_start : end].decode(errors="replace").strip()

    def _environment(self, scratch, events):
        path = [*(str(ROOT / root) for root in SOURCE_ROOTS), os.environ.get("PYTHONPATH")]
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),  # So nothing need be installed.
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            "TMPDIR": str(scratch),
            "CI": "",  # A check may need more cards than there are.
            FOLDER_VARIABLE: str(self._record.folder),
            EVENTS_VARIABLE: str(events),
            START_VARIABLE: str(self._next),
        }


def _end_processes(pytest, events):
    """All that `pytest` has started, orphans too. On SIGABRT, Python shows each thread's stack."""
    ours = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(EVENTS_VARIABLE) == str(events)
    ]
    for number in (
        (signal.SIGTERM,) if sys.platform == "win32" else (signal.SIGABRT, signal.SIGKILL)
    ):
        for process in ours:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        ours = psutil.wait_procs(ours, timeout=3)[1]
    pytest.poll()
