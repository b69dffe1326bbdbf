"""Child processes, and the rule for which of them failed first."""

import sys

import pytest

from anyreduce._process.child import ChildProcess, is_alive
from anyreduce._process.first_cause import Failure
from anyreduce._process.supervisor import Supervisor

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
