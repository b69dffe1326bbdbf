"""A clean close finishes what the program has started, and no close aborts the process."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import anyreduce
from tests.core.queue.test_background import on_each_backend
from tests.support.processes import Job, caught, run_ranks, wait_until

pytestmark = pytest.mark.exhaustive

LARGE = 4 << 20  # More than a socket holds.
CLOSES = {"close": anyreduce.Group.close, "destroy": lambda _: dist.destroy_process_group()}


def send_and_close(backend, close):
    group = anyreduce.init(backend, "cpu")
    received = torch.zeros(2, LARGE)
    for row, each in zip(received, groups := (None, dist.new_group()), strict=True):
        if group.rank == 0:
            dist.isend(row + 1, 1, each)
    if group.rank == 0:
        Path("closing").touch()
    else:
        wait_until(Path("closing").exists)
        time.sleep(0.3)
        for row, each in zip(received, groups, strict=True):
            dist.irecv(row, 0, each).wait()
    CLOSES[close](group)
    return received.mean().item()


@on_each_backend
def test_a_send_that_nothing_waited_for_arrives(backend, host):
    assert run_ranks(send_and_close, 2, backend, "close", host=host) == [0, 1]


def send_in_vain(backend, senders):
    with anyreduce.init(backend, "cpu") as group:
        if group.rank < senders:
            dist.isend(torch.ones(LARGE), 1 - group.rank)
        group.barrier()


@on_each_backend
def test_a_send_that_is_never_received_ends_with_a_warning(backend, host):
    with Job(send_in_vain, backend, 1, host=host) as job:
        job.start_ranks(2)
        job.results(2)
        assert job.output().count("a send that nothing waited for has failed") == 1


def send_in_vain_in_a_ring(backend):
    with anyreduce.init(backend, "cpu") as world:
        groups = [None, dist.new_group(), dist.new_group()]
        dist.isend(torch.ones(LARGE), (world.rank + 1) % 3, groups[world.rank])


@on_each_backend
def test_ranks_that_all_send_in_vain_do_not_wait_for_each_other(backend, host):
    assert run_ranks(send_in_vain, 2, backend, 2, host=host) == [None] * 2
    assert run_ranks(send_in_vain_in_a_ring, 3, backend, host=host) == [None] * 3


def leave_with_a_send_under_way(backend, how):
    if anyreduce.init(backend, "cpu", timeout=60).rank:
        return str(caught(dist.barrier))
    dist.isend(torch.ones(LARGE), 1)
    if how == "in a finally block":
        with contextlib.suppress(ValueError):
            try:
                raise ValueError("a bug")
            finally:
                dist.destroy_process_group()


@on_each_backend
@pytest.mark.parametrize("how", ["at exit", "in a finally block"])
def test_a_peer_in_a_collective_hears_at_once_that_the_sender_is_leaving(backend, host, how):
    _, error = run_ranks(leave_with_a_send_under_way, 2, backend, how, host=host)
    tells_why = how != "at exit" and hasattr(dist.ProcessGroup, "shutdown")
    assert ("ValueError: a bug" if tells_why else "") in error
    assert "Gave up" not in error


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(0.5)
        if self.path.name == "full disk":
            raise OSError("no space left")
        return super().write_data(plan, planner)


def save_and_close(backend, close, folder):
    group = anyreduce.init(backend, "cpu")
    dcp.async_save({"w": torch.arange(9.0)}, storage_writer=SlowWriter(folder))
    CLOSES[close](group)
    if Path(folder, ".metadata").exists():
        dcp.load(state := {"w": torch.zeros(9)}, checkpoint_id=folder)
        return state["w"].sum().item()


@on_each_backend
@pytest.mark.parametrize("close", CLOSES)
def test_a_save_that_nothing_waited_for_is_whole(backend, host, close):
    assert run_ranks(save_and_close, 2, backend, close, "saved", host=host) == [36, 36]


def save_alone():
    with anyreduce.init(device="cpu") as world:
        options = {"checkpoint_id": "saved", "process_group": dist.new_group([0])}
        if world.rank == 0:
            saving = dcp.async_save({"w": torch.ones(1)}, **options)
            return list(saving.result().state_dict_metadata)


def test_a_group_of_one_can_save():
    assert run_ranks(save_alone, 2) == [["w"], None]


def test_a_save_that_fails_during_the_close_is_reported():
    with Job(save_and_close, "shm", "close", "full disk") as job:
        job.start_ranks(2)
        assert job.results(2) == [None, None]
        assert job.output().count("an async_save() has failed") == 2


def lose_a_rank_as_a_save_opens_its_group(backend, lost):
    if anyreduce.init(backend, "cpu", timeout=20).rank == lost:
        wait_until(Path("saving").exists)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    dcp.async_save({"w": torch.ones(9)}, checkpoint_id="saved")
    Path("saving").touch()
    dist.barrier()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
@on_each_backend
@pytest.mark.parametrize("lost", [0, 1])
def test_the_survivors_exit_with_their_error(backend, host, lost):
    with Job(lose_a_rank_as_a_save_opens_its_group, backend, lost, host=host) as job:
        codes = [process.wait(120) for process in job.start_ranks(3)]
        assert codes == [-signal.SIGKILL if rank == lost else 1 for rank in range(3)]
