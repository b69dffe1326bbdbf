"""Ranks that disagree, die or freeze. The timeout is long unless the test is about it."""

import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import anyreduce
from anyreduce._rendezvous import deadline
from tests.support.machines import CPU, Host
from tests.support.processes import Job, caught, file_barrier, run_ranks, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")
not_under_wine = pytest.mark.skipif(
    "WINEPREFIX" in os.environ,
    reason="Wine can keep the socket of a process that is killed inside a socket call open",
)

# What ranks 0 and 1 do, what rank 2 does, and what all must then be told.
DISAGREEMENTS = [
    (
        lambda g: g.all_reduce(torch.ones(4)),
        lambda g: g.all_reduce(torch.ones(4), "max"),
        "(sum)|(max)",
    ),
    (
        lambda g: g.all_reduce(torch.ones(4)),
        lambda g: g.all_reduce(torch.ones(4).int()),
        "float32|int32",
    ),
    (
        lambda g: g.all_reduce(torch.ones(900_000)),
        lambda g: g.all_reduce(torch.ones(0)),
        "900000 x|of 0 x",
    ),
    (
        lambda g: g.barrier(),
        lambda g: g.all_gather(torch.ones(1)),
        "rank 1: barrier|rank 2: all_gather",
    ),
    (
        lambda g: g.broadcast(torch.ones(1)),
        lambda g: g.broadcast(torch.ones(1), 2),
        "from rank 0|from rank 2",
    ),
    (
        lambda g: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        lambda g: dist.all_to_all_single(torch.ones(3), torch.ones(6)),
        "rank 2 sends 2 elements|rank 0 expects 1",
    ),
]


def disagree():
    errors = []
    for usual, odd, _ in DISAGREEMENTS:
        with anyreduce.init("shm", "cpu") as group:
            errors.append((caught(odd if group.rank == 2 else usual, group), caught(group.barrier)))
    with anyreduce.init("shm", "cpu") as group:
        # The sender hears of it in send() only if the receiver leaves before it has finished.
        calls = [
            lambda: dist.recv(torch.ones(3), 2),
            group.barrier,
            lambda: (dist.send(torch.ones(2), 0), group.barrier()),
        ]
        mismatch = caught(calls[group.rank])
    return errors, mismatch


def test_ranks_that_disagree_all_raise_and_show_both_sides():
    for errors, mismatch in run_ranks(disagree, 3):
        for (error, afterwards), (_, _, sides) in zip(errors, DISAGREEMENTS, strict=True):
            assert isinstance(error, anyreduce.CollectiveError)
            assert [side for side in sides.split("|") if side not in str(error)] == []
            assert "stays failed" in str(afterwards)
        assert "rank 2 sends 2 x float32, but rank 0 expects 3 x float32" in str(mismatch)


def ready(job, ranks=3):
    wait_until(lambda: len(list(job.folder.glob("ready-*"))) == ranks)


def say_ready(group):
    Path(f"ready-{group.rank}").touch()


def idle_beside_a_forked_child(group):
    if group.rank == 2 and os.fork() == 0:
        time.sleep(600)
    say_ready(group)
    time.sleep(600) if group.rank == 2 else group.barrier()


def transfer_for_ever(group):
    large = torch.zeros(20_000_000)
    group.all_reduce(large)
    say_ready(group)
    while True:
        group.all_reduce(large)


def wait_for_a_slow_rank(group):
    """Rank 2 has signalled, and rank 0 waits only for rank 1."""
    threading.Timer(0.5, say_ready, [group]).start()
    if group.rank == 1:
        wait_until(Path("failed-0").exists)
        group.barrier()  # Every signal for this one has been sent.
    group.barrier()


def wait_for_a_message(group):
    say_ready(group)
    time.sleep(600) if group.rank == 2 else dist.recv(torch.ones(1), group.rank + 1)


def wait_in_backward(group):
    model = group.wrap(torch.nn.Linear(2, 1).to(group.device))
    loss = model(torch.ones(2, device=group.device))
    say_ready(group)
    time.sleep(600) if group.rank == 2 else loss.backward()


def fail_in(activity, **options):
    with anyreduce.init("shm", **options) as group:
        error, when = caught(activity, group), time.time()
        Path(f"failed-{group.rank}").touch()
        return error, when, caught(group.barrier)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activity", "host"),
    [
        pytest.param(idle_beside_a_forked_child, CPU, marks=posix_only),
        pytest.param(transfer_for_ever, CPU, marks=not_under_wine),
        (wait_for_a_slow_rank, CPU),
        (wait_for_a_message, CPU),
        (wait_in_backward, Host(1)),
        (wait_in_backward, Host(1, distributed=False)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_survivor_names_a_killed_rank_within_a_second(activity, host):
    with Job(fail_in, activity, host=host) as job:
        *survivors, victim = job.start_ranks(3)
        ready(job)
        victim.kill()
        killed = time.time()
        job.wait(survivors)
        for error, when, afterwards in map(job.result, (0, 1)):
            assert when - killed < 1
            assert isinstance(error, anyreduce.CollectiveError)
            assert "Lost rank 2" in str(error)
            assert "stays failed" in str(afterwards)


def leave_early(group):
    group.close() if group.rank == 2 else None
    group.barrier()


def test_a_rank_that_leaves_early_is_named():
    for error, *_ in run_ranks(fail_in, 3, leave_early)[:2]:
        assert "Lost rank 2: it left the group" in str(error)


def transfer_with_a_short_timeout():
    logging.basicConfig(stream=sys.stdout)
    deadline.WARN_AFTER = 1
    file_barrier(3)
    return fail_in(transfer_for_ever, timeout=5)


def test_a_frozen_rank_is_named_in_a_warning_and_then_at_the_timeout():
    with Job(transfer_with_a_short_timeout) as job:
        *others, frozen = job.start_ranks(3)
        ready(job)
        psutil.Process(frozen.pid).suspend()
        job.wait(others)
        for error, *_ in map(job.result, (0, 1)):
            assert "rank 2 after 5 s, waiting in all_reduce" in str(error)
        warnings = [line for line in job.output().splitlines() if "Still waiting in" in line]
        assert [line.endswith("rank 2.") for line in warnings] == [True, True]


def be_interrupted(activity):
    with anyreduce.init("shm") as group:
        try:
            return caught(activity, group)
        except KeyboardInterrupt as pending:  # The main thread's own, after backward's.
            return pending


@posix_only
@pytest.mark.parametrize(
    "activity", [idle_beside_a_forked_child, pytest.param(wait_in_backward, marks=pytest.mark.gpu)]
)
def test_ctrl_c_ends_a_wait_and_tells_the_others(activity):
    with Job(be_interrupted, activity, host=Host(1)) as job:
        ranks = job.start_ranks(3)
        ready(job)
        time.sleep(1)  # For rank 0 to get from there into its wait.
        ranks[0].send_signal(signal.SIGINT)
        job.wait(ranks[:2])
        assert isinstance(job.result(0), KeyboardInterrupt)
        assert "failed on rank 0, with KeyboardInterrupt" in str(job.result(1))
