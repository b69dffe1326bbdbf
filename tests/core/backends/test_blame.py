"""Errors name ranks as the job numbers them, and say where in the program each was."""

import inspect
import os
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.core.queue.test_background import on_each_backend
from tests.support.machines import Host
from tests.support.processes import Job, caught, run_ranks

pytestmark = pytest.mark.exhaustive


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (offset for offset, line in enumerate(lines) if text in line)
    return f"test_blame.py:{first + offset}, in {function.__name__}"


def save_on_rank_0_alone(rank, model):
    if rank == 0:
        dist.barrier()
    model(torch.ones(1, 1024, device=model.device)).sum().backward()


def go_out_of_step(backend, device):
    with anyreduce.init(backend, device) as group:
        model = group.wrap(torch.nn.Linear(1024, 1024).to(group.device))
        return str(caught(save_on_rank_0_alone, group.rank, model))


@pytest.mark.parametrize(
    ("backend", "device", "host"),
    [
        ("shm", "cpu", Host()),
        ("gloo", "cpu", Host(gloo="working")),
        pytest.param("shm", "cuda:0", Host(1), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_ranks_that_disagree_each_show_their_line(backend, device, host):
    for error in run_ranks(go_out_of_step, 3, backend, device, host=host):
        barrier, backward = (line_of(save_on_rank_0_alone, t) for t in ("barrier", "backward"))
        assert re.search(rf"rank 0: barrier.*\n +at .*{barrier}", error)
        assert re.search(rf"rank 1 and rank 2: all_reduce.*\n +at .*{backward}.*backward", error)
        assert "different numbers of batches, and a call that only rank 0 makes" in error


def mismatch_sizes_in_all_to_all(group, rank):
    dist.all_to_all_single(torch.ones(2 * rank), torch.ones(2 * rank), group=group)


# What ranks 1 and 2 do in their subgroup, and what rank 1 must hear.
FAULTS = {
    "rank 1: broadcast from rank 2 of 1 x": lambda group, rank: dist.broadcast(
        torch.ones(rank), 2, group
    ),
    "rank 2: reduce (sum) to rank 1 of 2 x": lambda group, rank: dist.reduce(
        torch.ones(rank), 1, group=group
    ),
    "rank 1 sends 1 element, but rank 2 expects 2": mismatch_sizes_in_all_to_all,
    "Gave up on rank 2 after": lambda group, rank: rank == 1 and dist.recv(torch.ones(1), 2, group),
}
FAULTS_OVER_SHM = {
    "rank 2 sends 2 x float32, but rank 1 expects 1 x": lambda group, rank: (
        dist.send(torch.ones(2), 1, group) if rank == 2 else dist.recv(torch.ones(1), 2, group)
    ),
    "Gave up on rank 2 after 2 s, waiting in barrier": lambda group, rank: (
        rank == 1 and dist.barrier(group)
    ),
}


def fail_in_subgroups(backend):
    with anyreduce.init(backend, "cpu") as world:
        for expected, fault in (FAULTS | (FAULTS_OVER_SHM if backend == "shm" else {})).items():
            group = dist.new_group([1, 2], timedelta(seconds=2))
            if world.rank == 1:
                assert expected in str(caught(fault, group, 1))
            elif world.rank == 2:
                caught(lambda fault=fault, group=group: (fault(group, 2), 1 / 0))
            world.barrier()


@on_each_backend
def test_errors_in_a_subgroup_name_global_ranks(backend, host):
    run_ranks(fail_in_subgroups, 3, backend, host=host)


def lose_rank_2_of_a_subgroup():
    world = anyreduce.init("shm", "cpu")
    groups = [dist.new_group([1, 2]) for _ in range(2)]
    world.barrier()
    if world.rank == 2:
        os._exit(0)
    if world.rank == 1:
        calls = [lambda: dist.barrier(groups[0]), lambda: dist.recv(torch.ones(1), 2, groups[1])]
        return [str(caught(call)) for call in calls]


def test_a_subgroup_names_its_lost_rank_by_its_global_number():
    with Job(lose_rank_2_of_a_subgroup) as job:
        job.start_ranks(3)
        job.wait()
        assert [error[:11] for error in job.result(1)] == ["Lost rank 2"] * 2


def open_a_subgroup_alone():
    with anyreduce.init("shm", "cpu") as world:
        error = world.rank == 1 and caught(dist.new_group, [1, 2], timedelta(seconds=1))
        world.barrier()
        return str(error)


def test_a_rank_that_never_joins_a_subgroup_is_named_by_its_global_number():
    assert "Gave up on rank 2" in run_ranks(open_a_subgroup_alone, 3)[1]
