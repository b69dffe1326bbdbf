"""Checks that end in every way, for test_evidence.py."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.evidence.record import keep
from tests.support.machines import CPU, Host
from tests.support.processes import run

pytestmark = pytest.mark.gpu


def test_a_refusal_to_pin_leaves():
    """By its name, this one has passed on a card."""
    keep("report.json", "{}")


def divide(number):
    return 1 / number


def test_raises():
    run(divide, 0)


@pytest.mark.parametrize("host", [CPU, Host(1, nccl="hangs"), Host(9)], ids=str)
def test_needs(host):
    host.launcher()


def test_crashes():
    print("last words")
    signal.raise_signal(signal.SIGSEGV)


def wait_for_ever():
    Path(os.environ["RANK_PID"]).write_text(str(os.getpid()))
    print("a rank's last words")
    time.sleep(600)


def test_hangs():
    run(wait_for_ever)


def test_bench_finds():
    """By its name, this one is among the most valuable."""
