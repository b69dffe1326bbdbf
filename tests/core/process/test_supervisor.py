"""Child processes, and the rule for which of them failed first."""

import sys

import psutil
import pytest

from anyreduce._process.child import ChildProcess, is_alive, module_command
from anyreduce._process.supervisor import Failure, Supervisor

PRIMARY, SECONDARY = 1, 2  # Exit codes.
FOR_EVER = "import time; time.sleep(600)"


def exits(code, after=0.0):
    return f"import sys, time; time.sleep({after}); sys.exit({code})"


def failure_of(rank, code):
    return Failure(rank, RuntimeError(), secondary=code == SECONDARY) if code else None


@pytest.mark.parametrize(
    ("programs", "cause_timeout", "first"),
    [
        ([exits(0), exits(0)], 600, None),
        ([FOR_EVER, exits(PRIMARY)], 600, 1),
        ([exits(SECONDARY), exits(PRIMARY, after=0.5), FOR_EVER], 600, 1),
        ([exits(0, after=0.5), exits(SECONDARY)], 600, 1),
        ([FOR_EVER, exits(SECONDARY)], 0.2, 1),
    ],
)
def test_a_secondary_failure_is_blamed_only_if_no_other_comes(programs, cause_timeout, first):
    with Supervisor() as supervisor:
        supervisor.children += (ChildProcess([sys.executable, "-c", each]) for each in programs)
        failure = supervisor.wait_for_failure(failure_of, cause_timeout)
    assert (failure and failure.rank) == first
    assert not any(is_alive(child.pid) for child in supervisor.children)


def test_a_child_finds_our_packages_and_leaves_other_pythons_their_own(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("import os; print(os.environ.get('PYTHONPATH'))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "the-users-own")
    child = ChildProcess(module_command("only_here"), output="capture")
    assert child.finish(60) is None
    assert child.lines == ["the-users-own"]


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere it is cheap, and shows a zombie")
def test_a_process_is_watched_without_listing_every_thread_of_the_system(monkeypatch):
    monkeypatch.delattr(psutil.Process, "status")
    child = ChildProcess([sys.executable, "-c", FOR_EVER])
    assert is_alive(child.pid)
    child.close()
    assert not is_alive(child.pid)
