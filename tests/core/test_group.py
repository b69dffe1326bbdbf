"""A Group's pickles, and its end."""

import copy
import pickle
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import anyreduce
from tests.support.processes import run_ranks

# Release 0.1.0 wrote this, as pickle.dumps((anyreduce.init, anyreduce.launch, a group of one), 0).
RELEASED = Path(__file__).with_name("group-0.1.0.pickle")


def test_functions_and_a_group_of_one_that_a_release_pickled_still_work():
    init, launch, released = pickle.loads(RELEASED.read_bytes().replace(b"\r\n", b"\n"))
    assert (init, launch) == (anyreduce.init, anyreduce.launch)
    for group in (released, pickle.loads(pickle.dumps(released))):
        with group:
            assert (group.world_size, group.device.type, group.plan.backend) == (1, "cpu", "none")
            assert group.all_gather(torch.ones(2)).tolist() == [[1, 1]]


def open_and_abandon():
    sockets = []
    for _ in range(4):
        group = anyreduce.init(device="cpu")
        assert copy.copy(group).all_reduce(torch.ones(1)).item() == 2
        sockets.append(sum(bool(each.raddr) for each in psutil.Process().net_connections("tcp")))
        group.barrier()
        dist.destroy_process_group()
    return sockets


def test_groups_that_torch_destroys_do_not_pile_up_sockets():
    _, of_rank_1 = run_ranks(open_and_abandon, 2)
    assert of_rank_1[-1] <= of_rank_1[1]
