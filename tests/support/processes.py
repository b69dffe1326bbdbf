"""Runs a function of a test module in real processes: one, or one for each rank."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tests.rigs.simgpu.site.simgpu import counters_by_process
from tests.support import forkserver
from tests.support.machines import CPU
from tests.support.worker import read_outcome

ROOT = Path(__file__).parents[2]
TIMEOUT = 360
ODD_NAME = "Zoë 长 #1 "  # As users' folders are named.
_READ_BY_SIMGPU = ("PATH", "PYTHONPATH")
# doctor tries every card, and ends. A split is on all of them.
_ON_EVERY_CARD = ("doctor/torch_child.py", "doctor/measuring.py", "anyreduce/_split/")
# What a function from each of these places would import anyway. The first match counts.
_PRELOADS = {
    "tests.lightning.any_package": "torch",
    "tests.lightning": "lightning",
    "tests.released.test_files": "lightning",
    "tests.released.test_rllib": "rllib",
    "tests.rllib": "rllib",
    "": "torch",
}


def can_fork():
    """With a torch that is built for GPUs, every process is new, as a user's would be."""
    in_a_session = forkserver.FOLDER_VARIABLE in os.environ
    return in_a_session and sys.platform == "linux" and not torch.backends.cuda.is_built()


def interpreter():
    """The program to start and its variables, so that a process's id is that of Python itself.

    In a venv on Windows, sys.executable is a redirector, which runs Python as its child.
    """
    if sys.platform == "win32" and sys.prefix != sys.base_prefix:
        return sys._base_executable, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def file_barrier(ranks):
    """Before a short timeout: on a busy machine, ranks finish their imports far apart."""
    Path(f"at-barrier-{os.environ['RANK']}").touch()
    wait_until(lambda: len(list(Path().glob("at-barrier-*"))) == ranks)


def serve():
    """Put this rank on its GPU, and serve it as `anyreduce run` would."""
    from anyreduce._intercept import hooks

    hooks.install()
    torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())


def shared_bytes():
    """How much shared memory this process has mapped. Linux only."""
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = (fields[0].split("-") for fields in lines if fields[1] == "rw-s")
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def caught(function, *args, **kwargs):
    """The exception that a call raises, for a worker to hand back among other results."""
    try:
        function(*args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        return error
    raise AssertionError(f"{function} raised nothing")


@functools.cache
def _set_by_simgpu(*launcher, **variables):
    """Its launcher does nothing but set variables."""
    listed = subprocess.check_output([*launcher, "env", "-0"], env=os.environ | variables)
    after = dict(each.split("=", 1) for each in os.fsdecode(listed).split("\0")[:-1])
    return {name: after[name] for name in after if "SIMGPU" in name or name in variables}


class Job:
    """Use as a context manager: it ends every process that it started.

    Processes that call `function` are forked from one that has imported torch, unless `fresh`.
    On simulated GPUs, it fails if any process has opened a context on more than `cards_each`.
    """

    def __init__(
        self,
        function=None,
        *args,
        host=CPU,
        env=None,
        under=(),
        fresh=False,
        cards_each=1,
        **kwargs,
    ):
        # Not at the top: some processes that import this module must not have anyreduce.
        from anyreduce._rendezvous.sockets import reserve_port

        prefix, variables = host.launcher()
        self._prefix = [*under, *prefix]
        self._counters, self._cards_each = tempfile.TemporaryDirectory(), cards_each
        variables["SIMGPU_STATS"] = self._counters.name if prefix else None
        self._env = {**variables, **(env or {})}
        self._forks = can_fork() and not (fresh or under)
        home = getattr(function, "__module__", "")
        self._preload = next(name for place, name in _PRELOADS.items() if home.startswith(place))
        self._scratch = tempfile.TemporaryDirectory(prefix=ODD_NAME, ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        (self.folder / "call").write_bytes(pickle.dumps((function, args, kwargs)))
        self.port = reserve_port()
        self.processes = []

    def start(self, *arguments, launcher=(), env=None, preload=None, stdout=None, python=None):
        """Start `python *arguments`, which by default calls the job's function.

        Other programs get a new interpreter, or are forked if `preload` names what they import.
        """
        if not arguments:
            arguments = [*launcher, "-m", "tests.support.worker", self.folder]
            preload = None if launcher else preload or self._preload
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": path, **self._env, **(env or {})}
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        with open(self.folder / f"output-{len(self.processes)}", "wb") as output:
            if preload and self._forks:
                process = self._fork(arguments, variables, output, preload)
            else:
                python, own_variables = (python, {}) if python else interpreter()
                process = subprocess.Popen(
                    [*self._prefix, python, *map(str, arguments)],
                    env=variables | own_variables,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout or output,
                    stderr=output,
                    start_new_session=True,
                )
        self.processes.append(process)
        return process

    def _fork(self, arguments, variables, output, preload):
        if self._prefix:
            read = {name: variables[name] for name in _READ_BY_SIMGPU if name in variables}
            variables = variables | _set_by_simgpu(*self._prefix, **read)
        server = preload, forkserver.server_environment(preload, variables), len(self.processes)
        if preload == "rllib":  # Its workers will need the others.
            forkserver.start_servers(*server[:2])
        with open(os.devnull) as nothing:
            streams = [nothing.fileno(), output.fileno(), output.fileno()]
            return forkserver.ForkedProcess(server, arguments, variables, self.folder, streams)

    def start_rank(self, rank, world_size, **env):
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self.port}
        return self.start(env=variables | env)

    def start_ranks(self, world_size):
        return [self.start_rank(rank, world_size) for rank in range(world_size)]

    def wait(self, processes=None):
        for process in processes or self.processes:
            process.wait(TIMEOUT)

    def result(self, rank=0):
        return read_outcome(self.folder / f"outcome-{rank}")

    def assert_none_is_left(self):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self.survivors())
        assert [process.cmdline() for process in self.survivors()] == []

    def assert_no_card_is_wasted(self):
        for pid, cards in counters_by_process(self._counters.name).items():
            opened = [number for number, card in enumerate(cards) if card["contexts"]]
            if len(opened) > self._cards_each:
                stacks = Path(self._counters.name, f"{pid}.contexts").read_text()
                is_meant = any(each in stacks for each in _ON_EVERY_CARD)
                assert is_meant, f"process {pid} has contexts on GPUs {opened}\n{stacks}"

    def results(self, world_size):
        self.wait()
        self.assert_none_is_left()
        assert [process.returncode for process in self.processes] == [0] * len(self.processes)
        return [self.result(rank) for rank in range(world_size)]

    def output(self):
        paths = sorted(self.folder.glob("output-*"))
        return "".join(path.read_text("utf-8", errors="replace") for path in paths)

    def survivors(self):
        """The live processes of this job, orphans included."""
        found = []
        for root in self.processes:
            with contextlib.suppress(psutil.Error):
                if root.poll() is None:
                    found += [psutil.Process(root.pid), *psutil.Process(root.pid).children(True)]
        sessions = {root.pid for root in self.processes}
        for process in psutil.process_iter() if hasattr(os, "getsid") else ():
            with contextlib.suppress(psutil.Error, OSError):
                # Ray's forked workers have sessions of their own.
                ours = os.getsid(process.pid) in sessions or process.cwd() == str(self.folder)
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for process in self.survivors():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()
        print(self.output())  # pytest shows it if the test fails.
        with self._scratch, self._counters:
            if kind is None:
                self.assert_no_card_is_wasted()


def run(function, *args, **kwargs):
    """Call `function` in another process, and return its result."""
    return run_script(function, 1, *args, **kwargs)[0]


def run_script(function, world_size, *args, **kwargs):
    """Call a `function` that starts the other ranks itself, and return each rank's result."""
    with Job(function, *args, **kwargs) as job:
        job.start()
        return job.results(world_size)


def run_ranks(function, world_size, *args, **kwargs):
    """Call `function` on each rank, with torchrun's variables set, and return the results."""
    with Job(function, *args, **kwargs) as job:
        job.start_ranks(world_size)
        return job.results(world_size)


class Finished(NamedTuple):
    code: int
    stdout: str
    stderr: str


def run_command(*arguments, **options):
    """Run `anyreduce *arguments`, which must leave no process."""
    with Job(**options) as job, open(job.folder / "output-standard", "w+", encoding="cp437") as out:
        process = job.start("-m", "anyreduce", *arguments, stdout=out)
        job.wait()
        job.assert_none_is_left()
        out.seek(0)
        return Finished(
            process.returncode, out.read(), (job.folder / "output-0").read_text("cp437")
        )
