"""An exception, Ctrl-C or a signal ends all three ranks, shows the cause, and leaves no process."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.machines import CPU, Host
from tests.support.processes import TIMEOUT, Job, wait_until

SCRIPT = Path(__file__).with_name("failing.py")
NO_DISTRIBUTED = Host(distributed=False)
SOON = 30  # Generous, since it only has to tell an ending from a hang.

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals, or forks")
exhaustive = pytest.mark.exhaustive


@contextlib.contextmanager
def training(*arguments, host=CPU, env=None):
    """Yields when every rank has made a step."""
    with Job(host=host, env=env) as job:
        job.start(SCRIPT, *arguments, preload="lightning")
        pids = [wait_until(lambda r=rank: read(job, f"pid-{r}"), TIMEOUT) for rank in range(3)]
        yield job, [int(pid) for pid in pids]


def read(job, name):
    with contextlib.suppress(OSError):
        return (job.folder / name).read_text()


@posix
@pytest.mark.parametrize(
    ("framework", "start_method", "fault", "host", "backend"),
    [
        ("fit", "popen", "quietly on 0", CPU, "gloo"),
        pytest.param("fit", "popen", "on 1", NO_DISTRIBUTED, "shm", marks=exhaustive),
        ("fit", "fork", "on 1", CPU, "gloo"),
        ("fabric", "popen", "on 0", NO_DISTRIBUTED, "shm"),
        ("fabric", "fork", "on 1", NO_DISTRIBUTED, "shm"),
    ],
    ids=str,
)
def test_an_exception(framework, start_method, fault, host, backend):
    arguments = (framework, start_method, f"raises {fault}")
    with training(*arguments, host=host, env={"ANYREDUCE_BACKEND": backend}) as (job, _):
        wait_until(lambda: not job.survivors(), SOON)
        assert job.processes[0].wait() != 0
        assert 'raise ZeroDivisionError("the first cause")' in job.output()
        if start_method == "fork":
            assert job.output().rstrip().endswith("ZeroDivisionError: the first cause")
        else:
            cause = f"The group failed on rank {fault[-1]}, with ZeroDivisionError: the first cause"
            assert cause in job.output() or "Child process with PID" in job.output()


def test_an_exception_that_every_rank_catches_ends_none():
    with training("fit", "popen", "raises on all") as (job, _):
        job.wait()
        assert job.processes[0].returncode == 0
        assert "Rank 0 has finished" in job.output()


@posix
@pytest.mark.parametrize(
    ("rank", "host"),
    [
        pytest.param(0, CPU, marks=[pytest.mark.old_releases, exhaustive]),
        (2, NO_DISTRIBUTED),
        pytest.param("the whole group", CPU, marks=exhaustive),
    ],
    ids=str,
)
def test_sigterm_on_any_rank_stops_all_on_one_step_so_that_they_can_save(rank, host):
    with training("fit", "popen", "saves", host=host) as (job, pids):
        os.kill(pids[rank] if isinstance(rank, int) else -pids[0], signal.SIGTERM)
        wait_until(lambda: not job.survivors(), SOON)
        step = torch.load(job.folder / "last.ckpt")["global_step"]
        stopped = {read(job, f"stopped-{rank}") for rank in range(3)}
        assert stopped == {f"SIGTERMException at step {step}"}
        assert f"rank {rank if isinstance(rank, int) else 0} received SIGTERM" in job.output()
        assert "Traceback" not in job.output()


@posix
@pytest.mark.parametrize(
    ("framework", "start_method", "fault", "target", "number", "cause"),
    [
        pytest.param(
            "predict",
            "popen",
            "none",
            1,
            "SIGTERM",
            "rank 1, with SIGTERMException",
            marks=exhaustive,
        ),
        ("fit", "popen", "stalls", 0, "SIGKILL", "Lost rank 0"),
        ("fit", "fork", "stalls", "parent", "SIGINT", "KeyboardInterrupt"),
        ("fit", "fork", "stalls", "parent", "SIGKILL", "that started this rank is gone"),
        ("fabric", "fork", "none", 2, "SIGKILL", "Lost rank 2: it ended with SIGKILL"),
        ("fit", "popen", "none", "terminal", "SIGINT", "KeyboardInterrupt"),
        pytest.param(
            "fabric", "popen", "stalls", 0, "SIGINT", "0, with Keyboard", marks=exhaustive
        ),
        pytest.param("fabric", "popen", "stalls", 0, "SIGTERM", "Lost rank 0", marks=exhaustive),
    ],
)
def test_a_signal(framework, start_method, fault, target, number, cause):
    with training(framework, start_method, fault) as (job, pids):
        parent = job.processes[0].pid
        targets = {"parent": parent, "terminal": -parent, **dict(enumerate(pids))}
        os.kill(targets[target], getattr(signal, number))
        wait_until(lambda: not job.survivors(), SOON)
        assert cause in job.output()
        assert job.processes[0].wait() != 0


@posix
@exhaustive
def test_ranks_do_not_wait_for_a_rank_0_that_died_while_they_started():
    with Job() as job:
        starter = psutil.Process(job.start(SCRIPT, "fabric", "popen", "none").pid)
        wait_until(lambda: len(starter.children()) == 2, TIMEOUT)
        starter.kill()
        wait_until(lambda: not job.survivors(), TIMEOUT)
        assert job.output().count("CollectiveError: Lost rank 0 before it had joined") == 2
