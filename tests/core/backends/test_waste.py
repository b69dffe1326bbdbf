"""No context, copy or search that a job does not need."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import anyreduce
from tests.core.queue.test_background import first_rank_0
from tests.support.machines import Host
from tests.support.processes import caught, run_ranks, serve

pytestmark = pytest.mark.exhaustive


def run_callbacks():
    with anyreduce.init("shm", "cuda") as group:
        model = group.wrap(torch.nn.Linear(1024, 1024).to(group.device))
        model.register_comm_hook(None, fp16_compress_hook)
        model(torch.ones(1, 1024, device=group.device)).sum().backward()

        def then(tensor):
            future = dist.all_reduce(tensor, async_op=True).get_future()
            return torch.futures.collect_all([future.then(id), future]).then(id)

        for device in ("cuda", "cpu"):
            first_rank_0(group, device, lambda on=device: then(torch.ones(1, device=on))).wait()
        caught(lambda: then(torch.ones(1 + group.rank, device=group.device)).then(abs).wait())
        return [torch._C._cuda_hasPrimaryContext(index) for index in range(2)]


@pytest.mark.gpu
@pytest.mark.parametrize("host", [Host(2)], ids=str)
def test_callbacks_open_no_context_on_another_gpu(host):
    assert run_ranks(run_callbacks, 2, host=host) == [[True, False], [False, True]]


def work_alone(group):
    model = DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda(), process_group=group)
    batch, outputs = torch.full([1, 1024], 2.0, device="cuda"), torch.zeros(3, 1024, device="cuda")

    def step():
        model.zero_grad()
        model(batch).sum().backward()
        dist.all_gather_into_tensor(outputs[0], batch[0], group, async_op=True).wait()
        dist.reduce_scatter_tensor(outputs[1], batch[0], dist.ReduceOp.AVG, group)
        dist.all_to_all_single(outputs[2], batch[0], group=group)
        dist.broadcast(batch, dist.get_rank(), group)
        dist.reduce(batch, dist.get_rank(), group=group)

    import simgpu

    step(), step()  # DDP rebuilds its buckets once.
    before = simgpu.counters()[0]
    step()
    cost = {name: count - before[name] for name, count in simgpu.counters()[0].items()}
    values = torch.cat([outputs, model.module.weight.grad]).unique().tolist()
    return values, cost["bytes_sent"], cost["bytes_received"], cost["syncs"]


def serve_one_rank():
    serve()
    dist.init_process_group("nccl")
    return work_alone(None)


def make_groups_of_one():
    with anyreduce.init(device="cuda:0") as world:
        return work_alone([dist.new_group([rank]) for rank in range(2)][world.rank])


@pytest.mark.parametrize(("start", "ranks"), [(serve_one_rank, 1), (make_groups_of_one, 2)])
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_group_of_one_moves_nothing_and_never_waits(start, ranks, backend):
    host, env = Host(1, nccl="absent"), {"ANYREDUCE_BACKEND": backend}
    assert run_ranks(start, ranks, host=host, env=env) == [([2], 0, 0, 0)] * ranks


def lines_run_for_a_receive():
    def count(*_):
        lines[-1] += 1
        return count

    with anyreduce.init("shm", "cpu") as group:
        tensors, works, lines = torch.arange(300.0).mul(group.rank).view(-1, 1), [], []
        for tag, tensor in enumerate(tensors if group.rank == 0 else ()):
            lines.append(0)
            sys.settrace(count)
            works.append(dist.irecv(tensor, 1 if tag % 2 else None, tag=tag % 7))
            sys.settrace(None)
        group.barrier()
        for work in works or [dist.isend(each, 0, tag=n % 7) for n, each in enumerate(tensors)]:
            work.wait()
        assert tensors.flatten().equal(torch.arange(300.0))
        return lines


def test_a_receive_costs_the_same_however_many_are_pending():
    lines, _ = run_ranks(lines_run_for_a_receive, 2)
    assert min(lines[-10:]) <= min(lines[10:20])
