"""Calls pair with the right calls of other ranks, and see what those ahead of them have written."""

import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.futures import collect_all

import anyreduce
from tests.core.queue.test_background import first_rank_0, on_each_backend
from tests.support.machines import Host
from tests.support.processes import caught, run_ranks, serve, wait_until

pytestmark = pytest.mark.exhaustive

OVERLAPPING = {
    "all_gather": lambda a, b, **how: dist.all_gather([a, b], a, **how),
    "reduce_scatter": lambda a, b, **how: dist.reduce_scatter(a, [b, a], **how),
    "all_to_all": lambda a, b, **how: dist.all_to_all([a, b], [b, a], **how),
    "premultiplied": lambda a, b, **how: dist.reduce_scatter(
        a, [b, a], dist._make_nccl_premul_sum(1.0), **how
    ),
}


def follow_a_sum_with_overlapping_calls(backend):
    results = {}
    with anyreduce.init(backend, "cpu") as group:
        for name, call in OVERLAPPING.items():
            full = torch.full((2, 2), group.rank + 1.0)

            def start(full=full, call=call):
                dist.all_reduce(full, async_op=True)
                return call(*full.chunk(2, dim=1), async_op=True)

            first_rank_0(group, name, start).wait()
            results[name] = full[0].tolist()
    return results


@on_each_backend
def test_an_input_that_overlaps_its_outputs_is_read_in_its_turn(backend, host):
    expected = {"all_gather": [3, 3], "all_to_all": [3, 3]}
    expected |= {"reduce_scatter": [6, 3], "premultiplied": [6, 3]}
    assert run_ranks(follow_a_sum_with_overlapping_calls, 2, backend, host=host) == [expected] * 2


def sum_in_a_callback_of_collect_all(backend):
    with anyreduce.init(backend, "cpu") as group:
        parts, inside, after = torch.ones(2, 1), torch.tensor([1.0]), torch.tensor([100.0])

        def start():
            works = [dist.all_reduce(part, async_op=True) for part in parts]
            collected = collect_all(futures := [work.get_future() for work in works])
            if group.rank == 1:  # So its callback runs at once, and that of rank 0 later.
                collected.wait()
            chained = collected.then(lambda _: dist.all_reduce(inside.mul_(parts.sum())))
            futures.append(chained)  # The callback must not come to wait for itself.
            return chained, dist.all_reduce(after, async_op=True)

        for each in first_rank_0(group, "started", start):
            each.wait()
        return inside.item(), after.item()


@on_each_backend
def test_a_callback_of_collect_all_keeps_its_place(backend, host):
    assert run_ranks(sum_in_a_callback_of_collect_all, 2, backend, host=host) == [(8, 200)] * 2


def collect_with(other):
    with anyreduce.init(device="cpu", timeout=20) as world:
        group, own = dist.new_group(), torch.futures.Future()
        first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if world.rank:
            dist.barrier()
        second = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        collected = collect_all([first, second if other == "another group's" else own])
        harmless = collected.then(lambda _: 7)
        if not world.rank:
            dist.barrier()  # It must not wait for the callback.
        summing = collected.then(lambda _: dist.barrier())
        own.set_result(None)
        return harmless.wait(), str(caught(summing.wait))


@pytest.mark.parametrize("other", ["another group's", "the program's"])
def test_a_callback_that_has_no_place_may_make_no_collective(other):
    for harmless, refusal in run_ranks(collect_with, 2, other):
        assert harmless == 7
        assert "A callback of collect_all() makes a collective" in refusal


def sum_on_the_host_and_the_gpu_in_two_orders(in_a_subgroup):
    serve()
    dist.init_process_group("cpu:gloo,cuda:nccl")
    group, rank = dist.new_group() if in_a_subgroup else None, dist.get_rank()
    tensors = [torch.tensor(1.0, device="cuda"), torch.tensor(1000.0)]
    first, second = tensors[:: -1 if rank else 1]
    work = dist.all_reduce(first, group=group, async_op=True)
    dist.all_reduce(second, group=group)
    work.wait()

    def late():
        wait_until(Path(f"begun-{rank}").exists)
        dist.all_reduce(second, group=group)

    (thread := threading.Thread(target=late)).start()
    Path(f"begun-{rank}").touch()
    dist.all_reduce(first, group=group)
    thread.join()
    if rank:
        time.sleep(0.2)
    dist.all_reduce(count := torch.tensor(1), group=group, async_op=True)
    dist.barrier(group)  # Gloo has it, and first finishes its own calls.
    assert count == 2
    if rank:
        dist.recv(tensors[0], 0, group), dist.recv(tensors[1], 0, group)
    else:
        for sent in [dist.isend(tensor, 1, group) for tensor in reversed(tensors)]:
            sent.wait()
    dist.destroy_process_group()
    return [tensor.item() for tensor in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("host", [Host(1)], ids=str)  # NCCL refuses ranks that share it.
@pytest.mark.parametrize("in_a_subgroup", [False, True])
def test_host_and_gpu_tensors_each_have_the_order_of_their_own_library(host, in_a_subgroup):
    results = run_ranks(sum_on_the_host_and_the_gpu_in_two_orders, 2, in_a_subgroup, host=host)
    assert results == [[4, 4000]] * 2
