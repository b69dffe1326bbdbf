"""The launcher of `anyreduce run`: starts a command or its ranks, and stops them together."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence

from anyreduce._errors import OptionError
from anyreduce._launch.command import for_popen
from anyreduce._launch.job import JOB_VARIABLE, secondary_marker
from anyreduce._launch.reaper import start_reaper
from anyreduce._log import print_to_stderr
from anyreduce._process.child import ChildProcess, describe_exit, kill_tree
from anyreduce._process.exits import EXITS_VARIABLE, note_exit
from anyreduce._process.first_cause import Failure
from anyreduce._process.shutdown import GRACE
from anyreduce._process.supervisor import Supervisor

# Once told to stop, a rank may be saving a checkpoint.
_STOP_TIMEOUT = 30.0
# A failure shows only when its rank exits, which can be slower than those that it brought down.
_CAUSE_TIMEOUT = 10.0
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")


def run_job(
    command: Sequence[str],
    ranks: Sequence[Mapping[str, str]],
    shared: Mapping[str, str],
    at_end: Callable[[str], None],
    folder_variables: Sequence[str] = (),
) -> int:
    """Run `command` with each rank's variables and the `shared` ones, and return the exit code.

    With no `ranks`, it runs once, as no rank. `at_end` is given the job's folder, and so are
    the `folder_variables`.
    """
    folder = tempfile.mkdtemp(prefix="anyreduce-")
    job, reaper = _Job(folder, named_ranks=bool(ranks)), start_reaper(folder)
    folders = dict.fromkeys([JOB_VARIABLE, EXITS_VARIABLE, *folder_variables], folder)
    try:
        for own in ranks or [{}]:
            reaper.write_line(job.start(command, {**shared, **own, **folders}))
        code = job.supervise()
        at_end(folder)
        return code
    finally:
        reaper.finish()


class _Job:
    """A Supervisor, with the launcher's signals passed on to the ranks."""

    def __init__(self, folder: str, *, named_ranks: bool) -> None:
        self._folder, self._named_ranks = folder, named_ranks
        self._supervisor = Supervisor[ChildProcess]()
        self._signals: list[int] = []
        for name in _STOP_SIGNALS:
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._on_stop_signal)
        if sys.platform != "win32":
            signal.signal(signal.SIGTSTP, self._pause)
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # Schedulers ask for a checkpoint so.
                signal.signal(number, self._forward)

    def start(self, command: Sequence[str], variables: Mapping[str, str]) -> int:
        try:
            # In a session of its own, so that it gets each signal once, and not the terminal's too.
            rank = ChildProcess(for_popen(command), variables, start_new_session=True)
        except OSError as error:
            raise OptionError(
                f"Cannot start {command[0]}: {error.strerror}.\nIf it is a script, check its #! "
                "line and its line endings, or name the program that runs it."
            ) from error
        self._supervisor.children.append(rank)
        return rank.pid

    def supervise(self) -> int:
        with self._supervisor as supervisor:
            failure = supervisor.wait_for_failure(self._failure_of, _CAUSE_TIMEOUT, self._signalled)
            if failure:
                # Those that notice by themselves run their `finally` blocks, which SIGTERM skips.
                supervisor.wait(GRACE, self._signalled)
                self._stop(signal.SIGTERM)
            elif self._signals:
                self._stop(self._signals[0])
        if not failure:
            return 128 + self._signals[0] if self._signals else 0
        code = supervisor.children[failure.rank].exit_code or 1
        if self._named_ranks:
            cause = f"rank {failure.rank} failed first, with {failure.error}"
            print_to_stderr(f"anyreduce: {cause}. Its output is above.")
        elif code < 0 or code > 255:
            print_to_stderr(f"anyreduce: the script ended with {failure.error}.")
        return code if code > 0 else 128 - code

    def _failure_of(self, rank: int, code: int | None) -> Failure | None:
        if code == 0:
            note_exit(self._folder, rank)
        if not code:
            return None
        secondary = secondary_marker(self._folder, rank).exists()
        return Failure(rank, ChildProcessError(describe_exit(code)), secondary)

    def _signalled(self) -> bool:
        return bool(self._signals)

    def _on_stop_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._supervisor.children and not self._named_ranks:
            self._send(number)  # As under plain python, the script decides what Ctrl-C means.
        else:
            self._signals.append(number)

    def _forward(self, number: int, _: object) -> None:
        for rank in self._supervisor.running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def _stop(self, number: int) -> None:
        """Signal the ranks, and wait for them. One more signal to the launcher ends the wait."""
        heard, supervisor = len(self._signals), self._supervisor
        self._send(number)
        supervisor.wait(GRACE, lambda: self._signals[heard:])
        if supervisor.running() and not self._signals[heard:]:
            waiting = f"waiting up to {_STOP_TIMEOUT:g} s for the job to stop"
            print_to_stderr(f"anyreduce: {waiting}. Ctrl-C kills it now.")
            supervisor.wait(_STOP_TIMEOUT, lambda: self._signals[heard:])

    def _send(self, number: int) -> None:
        for rank in self._supervisor.running():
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
