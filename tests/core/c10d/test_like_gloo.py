"""Ordinary uses of torch.distributed, which must go over our backends as over stock Gloo."""

import contextlib
import gc
import os
import sys
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import caught, run_ranks

WITH_GLOO = Host(gloo="working")
EACH_BACKEND = [("stock", WITH_GLOO), ("shm", CPU), ("gloo", WITH_GLOO)]
LONG = 400_003  # Several slots of the shm buffer.


@contextlib.contextmanager
def opened(backend):
    if backend == "stock":
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
        yield dist.get_rank()
        dist.barrier()
    else:
        with anyreduce.init(backend, "cpu", timeout=30) as group:
            yield group.rank


def join_with_uneven_inputs(rank):
    for divide, last in [(False, 2.0), (True, 1.0)]:
        model, seen = DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
        with model.join(divide_by_initial_world_size=divide):
            for _ in range(1 + rank):
                model.zero_grad()
                model(torch.tensor([1.0 + rank])).backward()
                seen.append(model.module.weight.grad.item())
        assert seen == [1.5, last][: 1 + rank]


def call_each_method_of_a_work(rank):
    # Through a box, only the C++ half of a Work is left, as for torch's own callers.
    for through_cpp in (False, True):
        work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
        if through_cpp:
            boxed, work = work.boxed(), None
            gc.collect()
            work = dist.Work.unbox(boxed)
        assert dist.Work.wait(work)
        assert work.wait(timedelta(seconds=9))
        assert work.wait(timeout=timedelta(seconds=9))
        assert dist.Work.is_completed(work)
        assert dist.Work.is_success(work)
        dist.Work.synchronize(work)
        results = [tensor, *dist.Work.result(work), *dist.Work.get_future(work).wait()]
        assert [result.item() for result in results] == [2, 2, 2]


def write_to_what_backward_has_saved(rank):
    writes = [
        lambda saved: dist.all_reduce(saved, dist.ReduceOp.MAX),
        lambda saved: dist.broadcast(saved, 0),
        lambda saved: dist.reduce(saved, 0, dist.ReduceOp.MAX),
        lambda saved: dist.scatter(saved, [saved.clone()] * 2 if rank == 0 else None),
        lambda saved: dist.all_to_all_single(saved, saved.clone()),
        lambda saved: dist.recv(saved, 0) if rank else dist.send(saved, 1),
    ]
    for write in writes:
        saved = (weight := torch.zeros(2, requires_grad=True)).exp()
        write(saved.detach())
        saved.sum().backward()
        assert weight.grad.tolist() == [1, 1]
    for guarded in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor):
        saved = torch.zeros(2, requires_grad=True).exp()
        guarded(saved.detach(), torch.ones(4 if guarded is dist.reduce_scatter_tensor else 1))
        assert "modified by an inplace operation" in str(caught(saved.sum().backward))


def use_as_scripts_do(backend):
    with opened(backend) as rank:
        join_with_uneven_inputs(rank)
        call_each_method_of_a_work(rank)
        write_to_what_backward_has_saved(rank)
    return True


@pytest.mark.parametrize(("backend", "host"), EACH_BACKEND, ids=str)
def test_join_works_and_the_version_counter(backend, host):
    assert all(run_ranks(use_as_scripts_do, 2, backend, host=host))


def train_compiled():
    if not dist.is_available():  # simgpu cannot take the search for DTensor out of torch's C++.
        sys.modules["torch.distributed.tensor"] = stub = types.ModuleType("tensor")
        stub.DTensor = type("DTensor", (), {})
    with anyreduce.init(device="cpu", timeout=60) as group:
        model = torch.compile(group.wrap(nn.Linear(1, 1, bias=False)), backend="aot_eager")
        reduce = dist.all_reduce if dist.is_available() else group.all_reduce

        @torch.compile(backend="aot_eager")
        def total_of(x):
            reduce(doubled := 2 * x)
            return group.all_gather(doubled + 1).sum()

        found = []
        for step in range(3):
            model.zero_grad()
            model(x := torch.tensor([float(step + group.rank)])).sum().backward()
            found.append((next(model.parameters()).grad.item(), total_of(x).item()))
        return found


@pytest.mark.parametrize("host", [CPU, Host(distributed=False)], ids=str)
def test_torch_compile_around_the_wrapper_and_around_collectives(host):
    assert run_ranks(train_compiled, 2, host=host) == [[(0.5, 6), (1.5, 14), (2.5, 22)]] * 2


def ask_for_subgroups(*libraries):
    new_group = dist.new_group  # As a library has imported it beforehand.
    found = []
    with anyreduce.init("shm", timeout=30) as group:
        for library in libraries:
            subgroup = new_group(backend=library)
            dist.all_reduce(total := torch.ones(1), group=subgroup)
            assert dist.get_backend(subgroup) == library
            if library == "gloo":
                dist.monitored_barrier(subgroup)
            found.append((total.item(), type(subgroup) is dist.ProcessGroup))
        assert (
            new_group([0], backend=libraries[0]) == dist.GroupMember.NON_GROUP_MEMBER
        ) == group.rank
    return found


def test_new_group_is_served_where_its_library_cannot_start():
    host = Host(nccl="absent", gloo="no-transport")
    found = run_ranks(ask_for_subgroups, 2, "gloo", "nccl", "cpu:gloo,cuda:nccl", host=host)
    assert found == [[(2, False)] * 3] * 2


def test_new_group_gets_a_gloo_that_works():
    assert run_ranks(ask_for_subgroups, 2, "gloo", host=WITH_GLOO) == [[(2, True)]] * 2


def pass_tensors_that_share_memory(backend):
    with anyreduce.init(backend, timeout=30) as group:
        rank, device = group.rank, group.device
        plain = torch.ones(3, 4, device=device)
        for shared in (plain[0].expand(3, 4), plain.flatten()[:6].unfold(0, 4, 1)):
            refusals = [
                caught(group.all_reduce, shared),
                caught(group.broadcast, shared, src=1 - rank),
                caught(dist.reduce, shared, rank),
                caught(dist.all_gather, [shared, plain], plain),
                caught(dist.reduce_scatter, shared, [plain, plain]),
                caught(dist.all_to_all, [shared, plain], [plain, plain]),
                caught(dist.recv, shared, 1 - rank),
            ]
            assert all("elements share memory" in str(refusal) for refusal in refusals)
            assert group.all_gather(shared).eq(1).all()  # To read one is harmless.
            assert group.broadcast(plain.new_zeros(3, 4) if rank else shared).eq(1).all()

        def values(rank, length):
            return torch.arange(length, device=device) + rank * 10**7

        whole = values(rank, 2 * LONG)
        dist.all_gather_into_tensor(whole, whole[5 : 5 + LONG])
        assert whole.equal(torch.cat([values(sender, LONG) + 5 for sender in range(2)]))
        whole = values(rank, 2 * LONG)
        dist.reduce_scatter_tensor(whole[5 : 5 + LONG], whole)
        assert whole[5 : 5 + LONG].equal((values(0, 2 * LONG) + values(1, 2 * LONG)).chunk(2)[rank])
        whole = values(rank, 2 * LONG)
        outputs, inputs = [whole[:0]] * 2, [whole[:0]] * 2
        outputs[1 - rank], inputs[1 - rank] = whole[5 : 5 + LONG], whole[:LONG]
        dist.all_to_all(outputs, inputs)
        assert whole[5 : 5 + LONG].equal(values(1 - rank, LONG))
    return True


@pytest.mark.parametrize(
    ("backend", "host"),
    [("shm", CPU), ("gloo", WITH_GLOO), pytest.param("shm", Host(1), marks=pytest.mark.gpu)],
    ids=str,
)
def test_tensors_that_share_memory_give_the_right_values_or_are_refused(backend, host):
    assert all(run_ranks(pass_tensors_that_share_memory, 2, backend, host=host))
