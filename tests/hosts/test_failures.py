"""A cut link and a killed rank, on two hosts of two ranks each."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.hosts import pause, resume, start_ranks, wait_for_pause
from tests.support.processes import caught

pytestmark = pytest.mark.xdist_group("hosts")

HOSTS = (0, 0, 1, 1)
TIMEOUT = 3
VICTIM = 3  # Not its host's leader.
OPERATIONS = {
    "hierarchical": ("auto", lambda group: group.all_reduce(torch.ones(1 << 20))),
    "flat": ("cpu", lambda group: group.all_reduce(torch.ones(1 << 20))),
    "broadcast": ("auto", lambda group: group.broadcast(torch.ones(1 << 20), 1)),
    "barrier": ("auto", lambda group: group.barrier()),
    "new_group": ("auto", lambda group: dist.new_group(timeout=timedelta(seconds=TIMEOUT))),
}


def fail_and_close(group, operation):
    started = time.monotonic()
    with group:
        error = caught(operation, group)
    return error, time.monotonic() - started


def run_through_faults(cuts):
    anyreduce.init(device="cpu").close()  # Imports and the probe take longer than TIMEOUT.
    found = {}
    for name in cuts:
        reduction, operation = OPERATIONS[name]
        group = anyreduce.init(device="cpu", reduction=reduction, timeout=TIMEOUT)
        pause(f"cut {name}")
        found[name] = fail_and_close(group, operation)
        pause(f"mend {name}")
    group = anyreduce.init(device="cpu", timeout=60)
    pause("kill")
    return found | {"kill": fail_and_close(group, OPERATIONS["hierarchical"][1])}


@pytest.mark.parametrize(
    "cuts",
    [
        pytest.param(["new_group", "hierarchical", "flat"], id="usual"),
        pytest.param(["broadcast", "barrier"], id="rest", marks=pytest.mark.exhaustive),
    ],
)
def test_a_cut_link_is_an_error_at_the_timeout_and_a_killed_rank_at_once(hosts, cuts):
    with hosts.jobs(run_through_faults, cuts) as jobs:
        processes = start_ranks(jobs, HOSTS)
        for name in cuts:
            wait_for_pause(jobs, len(HOSTS), f"cut {name}")
            with hosts.cut():
                resume(jobs, f"cut {name}")
                wait_for_pause(jobs, len(HOSTS), f"mend {name}")
            resume(jobs, f"mend {name}")
        wait_for_pause(jobs, len(HOSTS), "kill")
        processes[VICTIM].kill()
        resume(jobs, "kill")
        assert [process.wait(120) for process in processes] == [0, 0, 0, -signal.SIGKILL]
        ranks = [jobs[host].result(rank) for rank, host in enumerate(HOSTS[:VICTIM])]
    for found in ranks:
        assert all(isinstance(error, anyreduce.CollectiveError) for error, _ in found.values())
        for name in cuts:
            leeway = 5 if name == "new_group" else 2.5  # A stalled store is given up on last.
            assert TIMEOUT - 1 < found[name][1] < TIMEOUT + leeway
        assert found["kill"][1] < 10
