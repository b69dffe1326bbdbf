"""Collectives while a CUDA graph is being captured."""

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.machines import Host
from tests.support.processes import caught, run_ranks

pytestmark = [pytest.mark.exhaustive, pytest.mark.gpu]


def capture(backend):
    with anyreduce.init(backend, "cuda:0") as group:
        tensor, peer = torch.ones(2, device="cuda"), 1 - group.rank
        alone = [dist.new_group([rank]) for rank in range(2)][group.rank]
        calls = [
            lambda: group.all_reduce(tensor),
            lambda: dist.all_reduce(tensor, async_op=True),
            lambda: dist.isend(tensor, peer),
            lambda: dist.irecv(tensor, peer),
        ]
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor.neg()
            errors = list(map(caught, calls))
            dist.all_reduce(tensor, group=alone)
        return errors, group.all_reduce(tensor).tolist()


@pytest.mark.parametrize("host", [Host(1)], ids=str)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_collective_is_refused_and_the_group_goes_on(backend, host):
    for errors, afterwards in run_ranks(capture, 2, backend, host=host):
        for error in errors:
            assert isinstance(error, anyreduce.BackendError)
            assert "A CUDA graph is being captured" in str(error)
        assert afterwards == [2, 2]
