"""Starts the ranks of a script, and stops them together. It imports no torch."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from anyreduce._launch.job import JOB_VARIABLE, follower_mark
from anyreduce._launch.reaper import Reaper
from anyreduce._process.child import describe_exit, kill_tree
from anyreduce._process.shutdown import GRACE
from anyreduce._rendezvous.environment import variables_for_ranks

# Once told to stop, a rank may be saving a checkpoint.
_STOP_TIMEOUT = 30.0
# A rank that has failed can be slower to exit than those that it brought down.
_CAUSE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.02
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")


def run(python_arguments: Sequence[str], ranks: int | None) -> int:
    """Returns the exit code. Without `ranks`, runs one process and gives it no rank."""
    variables = variables_for_ranks(ranks) if ranks else [{}]
    folder = Path(tempfile.mkdtemp(prefix="anyreduce-"))
    job = _Job(folder, named_ranks=bool(ranks))
    with contextlib.closing(Reaper(folder)) as reaper:
        for own in variables:
            reaper.watch(job.start(python_arguments, own))
        return job.supervise()


class _Job:
    def __init__(self, folder: Path, *, named_ranks: bool) -> None:
        self._folder, self._named_ranks = folder, named_ranks
        self._ranks: list[subprocess.Popen[bytes]] = []
        self._failed: list[int] = []  # In the order in which they exited.
        self._signals: list[int] = []
        for name in _STOP_SIGNALS:
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._hear)
        if sys.platform != "win32":
            signal.signal(signal.SIGTSTP, self._pause)
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # Schedulers ask for a checkpoint so.
                signal.signal(number, self._pass_on)

    def start(self, python_arguments: Sequence[str], variables: Mapping[str, str]) -> int:
        path = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
        marks = {"PYTHONPATH": os.pathsep.join(filter(None, path)), JOB_VARIABLE: str(self._folder)}
        # Unbuffered, or the last words of a rank that is stopped would be lost. In a session of
        # its own, so that it gets each signal once: from us, and not from the terminal too.
        rank = subprocess.Popen(
            [sys.executable, "-u", *python_arguments],
            env={**os.environ, **marks, **variables},
            start_new_session=True,
        )
        self._ranks.append(rank)
        return rank.pid

    def supervise(self) -> int:
        self._wait(lambda: self._failed or self._signals)
        if self._signals:
            self._stop(self._signals[0])
            return 128 + self._signals[0]
        if not self._failed:
            return 0

        self._wait(lambda: self._first_cause() is not None or self._signals, _CAUSE_TIMEOUT)
        rank = self._failed[0] if (cause := self._first_cause()) is None else cause
        code = self._ranks[rank].returncode
        # Those that notice by themselves run their `finally` blocks, which SIGTERM would skip.
        self._wait(lambda: self._signals, GRACE)
        self._stop(signal.SIGTERM)
        if self._named_ranks:
            _say(f"rank {rank} failed first, with {describe_exit(code)}. Its output is above.")
        elif code < 0 or code > 255:
            _say(f"the script ended with {describe_exit(code)}.")
        return code if code > 0 else 128 - code

    def _hear(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._ranks and not self._named_ranks:
            self._send(number)  # As under plain python, the script decides what Ctrl-C means.
        else:
            self._signals.append(number)

    def _pass_on(self, number: int, _: object) -> None:
        for rank in self._ranks:
            rank.send_signal(number)

    def _first_cause(self) -> int | None:
        own_fault = (r for r in self._failed if not follower_mark(self._folder, r).exists())
        return next(own_fault, None)

    def _stop(self, number: int) -> None:
        heard = len(self._signals)
        self._send(number)
        self._wait(lambda: self._signals[heard:], GRACE)
        if self._running() and not self._signals[heard:]:
            _say(f"waiting up to {_STOP_TIMEOUT:g} s for the job to stop. Ctrl-C kills it now.")
            self._wait(lambda: self._signals[heard:], _STOP_TIMEOUT)
        for rank in self._running():
            kill_tree(rank.pid)
        self._wait(lambda: False, GRACE)

    def _send(self, number: int) -> None:
        for rank in self._running():
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(rank.pid, number)
            elif number == signal.SIGTERM:  # The console gives Ctrl-C to all of its processes.
                kill_tree(rank.pid)

    if sys.platform != "win32":

        def _pause(self, *_: object) -> None:
            self._send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._send(signal.SIGCONT)

    def _wait(self, until: Callable[[], object], timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while self._running() and not until() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)

    def _running(self) -> list["subprocess.Popen[bytes]"]:
        for rank, process in enumerate(self._ranks):
            if process.poll() and rank not in self._failed:
                self._failed.append(rank)
        return [process for process in self._ranks if process.returncode is None]


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone.
        print(f"anyreduce: {message}", file=sys.stderr, flush=True)
