"""The launcher of `anyreduce run`: starts a command or its ranks, and stops them together."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil

from anyreduce._launch.command import cannot_start, for_popen
from anyreduce._launch.reaper import SPARE_THE_REST, start_reaper
from anyreduce._log import print_to_stderr
from anyreduce._process.child import ChildProcess, describe_exit, is_alive, kill_tree
from anyreduce._process.job import EXITED, EXITS_VARIABLE, JOB_VARIABLE, SECONDARY, is_marked, mark
from anyreduce._process.supervisor import Failure, Supervisor
from anyreduce._process.timeouts import GRACE, SCRIPT_CAUSE_TIMEOUT, STOP_TIMEOUT, polling

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")


def run_job(
    command: Sequence[str],
    ranks: Sequence[Mapping[str, str]],
    shared: Mapping[str, str],
    at_end: Callable[[str, bool], None],
    folder_variables: Sequence[str] = (),
) -> int:
    """Run `command` with each rank's variables and the `shared` ones, and return the exit code.

    With no `ranks`, it runs once, as no rank, and a negative code is the signal that ended it.
    The `folder_variables` name the job's folder.
    `at_end` is given that folder, and whether the job succeeded.
    """
    folder = tempfile.mkdtemp(prefix="anyreduce-")
    job, reaper = _Job(folder, named_ranks=bool(ranks)), start_reaper(folder)
    names = [JOB_VARIABLE, *[EXITS_VARIABLE] * bool(ranks), *folder_variables]
    try:
        for own in ranks or [{}]:
            reaper.write_line(job.start(command, {**shared, **own, **dict.fromkeys(names, folder)}))
        code = job.supervise()
        at_end(folder, not code)
        return code
    finally:
        if job.ended_by_itself:  # It may have left a copy or an upload running.
            reaper.write_line(SPARE_THE_REST)
        reaper.finish()


class _Job:
    """A Supervisor, with the launcher's signals passed on to the ranks."""

    def __init__(self, folder: str, *, named_ranks: bool) -> None:
        self._folder, self._named_ranks = folder, named_ranks
        self._supervisor = Supervisor[ChildProcess]()
        self._signals: list[int] = []
        self._stopping: set[psutil.Process] = set()
        self.ended_by_itself = False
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
            raise cannot_start(command, error) from error
        self._supervisor.children.append(rank)
        return rank.pid

    def supervise(self) -> int:
        with self._supervisor as supervisor:
            failure = supervisor.wait_for_failure(
                self._failure_of, SCRIPT_CAUSE_TIMEOUT, self._signalled
            )
            if failure:
                # Those that notice by themselves run their `finally` blocks, which SIGTERM skips.
                supervisor.wait(GRACE, self._signalled)
            self._stop()
            killed = any(
                rank.exit_code is None or rank.exit_code < 0 for rank in supervisor.children
            )
        interrupted = signal.SIGINT in self._signals
        self.ended_by_itself = not (self._named_ranks and (failure or killed or interrupted))
        if not failure:
            return 128 + self._signals[0] if self._signals else 0
        code = supervisor.children[failure.rank].exit_code or 1
        if self._named_ranks:
            cause = f"rank {failure.rank} failed first, with {failure.error}"
            print_to_stderr(f"anyreduce: {cause}. Its output is above.")
        elif code < 0 or code > 255:
            print_to_stderr(f"anyreduce: the script ended with {failure.error}.")
        return 128 - code if code < 0 and self._named_ranks else code

    def _failure_of(self, rank: int, code: int | None) -> Failure | None:
        if code == 0:
            mark(self._folder, EXITED, rank)
        if not code:
            return None
        secondary = is_marked(self._folder, SECONDARY, rank)
        return Failure(rank, ChildProcessError(describe_exit(code)), secondary)

    def _signalled(self) -> bool:
        return bool(self._signals)

    def _on_stop_signal(self, number: int, _: object) -> None:
        if self._supervisor.children and not self._named_ranks:
            self._send(number)  # As under plain python, the command decides what a signal means.
        else:
            self._signals.append(number)

    def _forward(self, number: int, _: object) -> None:
        for rank in self._supervisor.running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, number)

    def _stop(self) -> None:
        """Pass on each signal, or else SIGTERM, and wait. A Ctrl-C after that ends the wait."""
        own = [] if self._signals else [signal.SIGTERM]
        sent, told = 0, False
        for waited in polling():
            if not (self._supervisor.running() or any(map(is_alive, self._stopping))):
                return
            signals = [*own, *self._signals]
            if signal.SIGINT in signals[1:] or (waited > STOP_TIMEOUT and not self._signals):
                return
            for number in signals[sent:]:
                self._send(number)
            sent = len(signals)
            if waited > GRACE and not told:
                told, limit = True, "" if self._signals else f" up to {STOP_TIMEOUT:g} s"
                print_to_stderr(
                    f"anyreduce: waiting{limit} for the job to stop. Ctrl-C kills it now."
                )

    def _send(self, number: int) -> None:
        for rank in self._supervisor.running():
            with contextlib.suppress(OSError, psutil.Error):
                if sys.platform == "win32":
                    if number == signal.SIGTERM:  # The console gives Ctrl-C to all its processes.
                        kill_tree(rank.pid)
                elif number not in (signal.SIGTERM, signal.SIGHUP):
                    os.killpg(rank.pid, number)  # As a terminal does.
                elif self._named_ranks:
                    own = psutil.Process(rank.pid)
                    self._stopping |= {own, *_trainers_of(own)}
                else:
                    os.kill(rank.pid, number)
        if sys.platform != "win32" and number in (signal.SIGTERM, signal.SIGHUP):
            for process in self._stopping:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    if sys.platform != "win32":

        def _pause(self, *_: object) -> None:
            self._send(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self._send(signal.SIGCONT)


def _trainers_of(process: psutil.Process) -> Iterator[psutil.Process]:
    """Yield the topmost Pythons. To save, they need their workers, and any `tee` that they feed."""
    with contextlib.suppress(psutil.Error):
        if os.path.basename(process.exe()).lower().startswith("python"):
            yield process
        else:
            for child in process.children():
                yield from _trainers_of(child)
