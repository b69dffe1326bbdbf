"""A rank waits for a second, which waits for a third."""

import time

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.processes import caught, file_barrier, run_ranks


def receive_in_a_chain():
    group = anyreduce.init("shm", "cpu", timeout=4)
    file_barrier(3)
    if group.rank == 1:
        time.sleep(6)
        return None
    time.sleep(group.rank)  # So rank 0 gives up first.
    return str(caught(dist.recv, torch.empty(1), {0: 2, 2: 1}[group.rank]))


@pytest.mark.exhaustive
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_a_rank_that_is_given_up_on_names_the_one_that_it_waits_for():
    first, _, second = run_ranks(receive_in_a_chain, 3)
    assert first.startswith("Gave up on rank 2 after 4 s")
    assert second == f"{first}\nThis rank was waiting for rank 1."
