"""Calls with async_op=True: they return at once, keep their order, and fail as clearly."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol

import anyreduce
from tests.core.backends.test_shm_failures import posix_only, ready, say_ready
from tests.support.machines import CPU, Host
from tests.support.processes import Job, caught, run_ranks, wait_until

LARGE, ASYNC = 700_000, {"async_op": True}
on_each_backend = pytest.mark.parametrize(
    ("backend", "host"), [("shm", CPU), ("gloo", Host(gloo="working"))], ids=["shm", "gloo"]
)


def first_rank_0(group, name, start):
    """Rank 1 makes its calls only when those of rank 0 have returned."""
    if group.rank == 1:
        wait_until(Path(name).exists)
    started = start()
    Path(name).touch()
    return started


def every_collective_returns_at_once(group):
    def own():
        return torch.full([2], group.rank + 1.0)

    def start():
        root, out = group.rank == 0, [own() for _ in range(6)]
        pairs = [[own(), own()] for _ in range(3)]
        works = [
            dist.all_reduce(out[0], async_op=True),
            dist.broadcast(out[1], 1, async_op=True),
            dist.reduce(out[2], 0, async_op=True),
            dist.scatter(out[3], [own() * 5] * 2 if root else None, async_op=True),
            dist.reduce_scatter(out[4], [own(), own()], async_op=True),
            dist.all_to_all_single(out[5], own(), async_op=True),
            dist.all_gather(pairs[0], own(), async_op=True),
            dist.gather(own(), pairs[1] if root else None, async_op=True),
            dist.all_to_all(pairs[2], [own(), own()], async_op=True),
            dist.barrier(async_op=True),
        ]
        assert not (root and any(work.is_completed() for work in works))
        return works, out, pairs

    works, outputs, pairs = first_rank_0(group, "every", start)
    works[-1].wait()
    assert all(work.is_completed() and work.is_success() for work in works)
    assert works[0].result()[0] is outputs[0]
    if group.rank == 0:
        outputs += [torch.stack(pair)[:, 0] for pair in pairs]
        expected = [[3, 3], [2, 2], [3, 3], [5, 5], [3, 3], *[[1, 2]] * 4]
        assert [output.tolist() for output in outputs] == expected


def calls_keep_their_order(group):
    tensor = torch.full([LARGE], group.rank + 1.0)

    def start():
        dist.all_reduce(tensor, dist.ReduceOp.PRODUCT, async_op=True)
        dist.all_reduce(tensor, async_op=True)

    first_rank_0(group, "order", start)
    assert group.all_reduce(tensor, "product").unique().tolist() == [16]


def ranks_may_differ_in_whether_they_wait(group):
    work = dist.all_reduce(ones := torch.ones(LARGE), async_op=group.rank == 0)
    if work:
        work.wait()
    assert ones.unique().tolist() == [2]


def groups_do_not_block_each_other(group):
    calls = [(torch.ones(size), dist.new_group()) for size in (2, LARGE)]
    in_own_order = calls[:: -1 if group.rank else 1]
    for work in [dist.all_reduce(x, group=over, async_op=True) for x, over in in_own_order]:
        work.wait()
    assert [x.unique().tolist() for x, _ in calls] == [[2], [2]]


def a_callback_makes_its_calls_at_the_place_where_it_was_added(group):
    """Rank 0 adds each callback before any call has ended, and rank 1 after all have."""
    tensors = [torch.full([2], 10.0**power) for power in range(6)]

    def sum_of(index):
        return dist.all_reduce(tensors[index], async_op=True).get_future()

    def start():
        first, second = sum_of(0), sum_of(1)
        if group.rank:
            second.wait()
        chained = first.then(lambda _: sum_of(2).wait())
        fourth = sum_of(3)
        if group.rank:
            fourth.wait()
        chained.add_done_callback(lambda _: sum_of(4))
        sum_of(5)

    first_rank_0(group, "callbacks", start)
    group.barrier()
    assert [tensor[0].item() for tensor in tensors] == [2 * 10**power for power in range(6)]


def callbacks_may_call_a_group_of_their_own(group):
    other, ones = dist.new_group(), [torch.ones(2) * size for size in (1, 2)]

    def sum_thrice(tensor):
        def twice_more(_):
            second = dist.all_reduce(tensor, group=other, async_op=True).get_future()
            return second.then(lambda _: dist.all_reduce(tensor)).wait()

        return dist.all_reduce(tensor, async_op=True).get_future().then(twice_more)

    torch.futures.wait_all(first_rank_0(group, "own", lambda: list(map(sum_thrice, ones))))
    assert [tensor[0].item() for tensor in ones] == [8, 16]


def a_callback_has_the_modes_of_the_code_that_added_it(group):
    def modes(_=None):
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return product.dtype, product.requires_grad, product.is_inference()

    def start():
        future, found = dist.barrier(async_op=True).get_future(), []
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode(), torch.autocast("cpu", enabled=mode is torch.no_grad):
                found.append((future.then(modes), modes()))
        return found

    for future, expected in first_rank_0(group, "modes", start):
        assert future.wait() == expected


def a_call_that_a_compiled_graph_will_wait_for_blocks(group):
    if mode := getattr(funcol, "allow_inflight_collective_as_graph_input_ctx", None):
        with mode():
            time.sleep(0.1 * group.rank)
            dist.all_reduce(ones := torch.ones(2), async_op=True)
            assert funcol.wait_tensor(ones).tolist() == [2, 2]


def a_forked_child_has_the_usual_switch_interval(group):
    def start():
        usual, work = sys.getswitchinterval(), dist.barrier(async_op=True)
        if group.rank == 0 and hasattr(os, "fork"):
            wait_until(lambda: sys.getswitchinterval() < usual)
            if not (child := os.fork()):
                os._exit(sys.getswitchinterval() != usual)
            assert os.waitpid(child, 0)[1] == 0
        return work

    wait_until(lambda: sys.getswitchinterval() > 1e-3)
    first_rank_0(group, "fork", start).wait()


def a_wait_that_times_out_leaves_the_call_going(group):
    def start():
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if group.rank == 0:
            assert "The call goes on" in str(caught(work.wait, timedelta(milliseconds=50)))
        return work

    work = first_rank_0(group, "timeout", start)
    assert work.wait(timedelta(seconds=60))
    assert work.result()[0].item() == 2


def a_bad_argument_is_refused_at_once(group):
    error = caught(dist.all_reduce, torch.ones(1).expand(3), async_op=True)
    assert isinstance(error, anyreduce.OptionError)
    group.barrier()


def blocking_calls_start_no_thread(group):
    dist.all_reduce(torch.ones(LARGE))
    small = group.wrap(torch.nn.Linear(4, 4))
    small(torch.ones(4)).sum().backward()
    assert "anyreduce-calls" not in [thread.name for thread in threading.enumerate()]


def nothing_of_a_finished_call_is_kept(group):
    usual = sys.getswitchinterval()
    dist.all_reduce(tensor := torch.ones(LARGE), async_op=True).get_future().wait()
    alive = weakref.ref(tensor)
    del tensor
    wait_until(lambda: alive() is None and sys.getswitchinterval() == usual, timeout=10)


def close_finishes_the_calls_of_subgroups_and_of_ended_threads(group):
    ones, other = torch.ones(2, LARGE), dist.new_group()

    def start():
        dist.all_reduce(ones[0], group=other, async_op=True)
        (thread := threading.Thread(target=dist.all_reduce, args=[ones[1]], kwargs=ASYNC)).start()
        thread.join()

    first_rank_0(group, "close", start)
    group.close()
    assert ones.unique().tolist() == [2]


CASES = [
    blocking_calls_start_no_thread,
    every_collective_returns_at_once,
    calls_keep_their_order,
    ranks_may_differ_in_whether_they_wait,
    groups_do_not_block_each_other,
    a_callback_makes_its_calls_at_the_place_where_it_was_added,
    callbacks_may_call_a_group_of_their_own,
    a_callback_has_the_modes_of_the_code_that_added_it,
    a_call_that_a_compiled_graph_will_wait_for_blocks,
    a_forked_child_has_the_usual_switch_interval,
    a_wait_that_times_out_leaves_the_call_going,
    a_bad_argument_is_refused_at_once,
    nothing_of_a_finished_call_is_kept,
    close_finishes_the_calls_of_subgroups_and_of_ended_threads,
]


def run_cases(backend):
    gc.disable()  # A tensor of a GPU's must not have to wait for the collector.
    with anyreduce.init(backend, "cpu", timeout=60) as group:
        for case in CASES:
            case(group)
    return len(CASES)


@on_each_backend
def test_calls_return_at_once_and_keep_their_order(backend, host):
    assert run_ranks(run_cases, 2, backend, host=host) == [len(CASES)] * 2


def disagree(group):
    works = [dist.all_reduce(torch.ones(2 + group.rank), async_op=True)]
    futures = [works[0].get_future()]
    return [caught(each.wait) for each in works + futures] + [caught(group.barrier)]


def time_out(group):
    if group.rank == 1:
        wait_until(Path("timed out").exists)
        return []
    dist.distributed_c10d._get_default_group().set_timeout(timedelta(seconds=0.3))
    works = [dist.barrier(async_op=True) for _ in range(2)]
    errors = [caught(work.wait) for work in reversed(works)]
    Path("timed out").touch()
    return errors


def time_out_behind_another_call(group):
    if group.rank == 1:
        wait_until(Path("timed out behind").exists)
        return []
    dist.barrier(async_op=True)
    error = caught(dist.group.WORLD.monitored_barrier, timedelta(seconds=0.2))
    Path("timed out behind").touch()
    return [error]


def close_under_a_waiter(group):
    if group.rank == 1:
        wait_until(Path("closed").exists)
        return []
    works = [dist.barrier(async_op=True) for _ in range(2)]
    (closing := threading.Timer(0.3, group.close)).start()
    errors = [caught(work.wait) for work in works]
    closing.join()
    Path("closed").touch()
    return errors


def raise_with_a_call_in_flight(group):
    if group.rank == 1:
        wait_until(Path("raised").exists)
        return []
    work = dist.barrier(async_op=True)
    group.__exit__(ValueError, ValueError(), None)
    Path("raised").touch()
    return [caught(work.wait)]


def never_wait(group):
    if group.rank == 0:
        dist.barrier(async_op=True)
    return []


FAULTS = {
    disagree: "The ranks disagree",
    time_out: "after 0.3 s",
    time_out_behind_another_call: "after 0.2 s",
    close_under_a_waiter: "closed",
    raise_with_a_call_in_flight: "closed",
    never_wait: "",
}


def run_faults(backend):
    errors = []
    for fault in FAULTS:
        with anyreduce.init(backend, "cpu", timeout=60) as group:
            errors.append(fault(group))
    assert "anyreduce-calls" not in [thread.name for thread in threading.enumerate()]
    return errors


@on_each_backend
def test_a_fault_is_raised_by_the_wait_or_else_logged(backend, host):
    with Job(run_faults, backend, host=host) as job:
        job.start_ranks(2)
        found, _ = job.results(2)
        assert [len(errors) for errors in found] == [3, 2, 1, 2, 1, 0]
        for errors, words in zip(found, FAULTS.values(), strict=True):
            assert all(isinstance(error, anyreduce.CollectiveError) for error in errors)
            assert [str(error) for error in errors if words not in str(error)] == []
        assert job.output().count("a call that nothing waited for has failed") == 1


def cross_callbacks():
    """Each callback would wait for the other."""
    with anyreduce.init("shm", "cpu", timeout=60) as group:
        first, second = dist.group.WORLD, dist.new_group()
        if group.rank == 1:
            wait_until(Path("added").exists)
            first.barrier()
            return wait_until(Path("refused").exists)
        early = dist.barrier(first, **ASYNC).get_future().then(lambda _: caught(second.barrier))
        dist.barrier(second, **ASYNC).get_future().then(lambda _: first.barrier())
        Path("added").touch()
        error = early.wait()
        Path("refused").touch()
        return error


def test_a_callback_that_has_lost_its_place_in_another_group_raises():
    error, _ = run_ranks(cross_callbacks, 2)
    assert isinstance(error, anyreduce.CollectiveError)
    assert "give it a group of its own" in str(error)


def wait_for_rank_2(backend):
    with anyreduce.init(backend, "cpu") as group:
        if group.rank == 2:
            say_ready(group)
            time.sleep(600)
        work = dist.all_reduce(torch.ones(LARGE), async_op=True)
        time.sleep(0.2)  # For the group's thread to take the call.
        threading.Timer(0.2, say_ready, [group]).start()
        return caught(work.get_future().wait if group.rank else work.wait), caught(group.barrier)


@on_each_backend
@pytest.mark.parametrize("fault", ["a death", pytest.param("Ctrl-C", marks=posix_only)])
def test_a_death_or_ctrl_c_ends_every_wait(backend, host, fault):
    with Job(wait_for_rank_2, backend, host=host) as job:
        *waiting, last = job.start_ranks(3)
        ready(job)
        last.kill() if fault == "a death" else waiting[0].send_signal(signal.SIGINT)
        job.wait(waiting)
        (first, afterwards), (second, _) = map(job.result, (0, 1))
        assert type(first) is (KeyboardInterrupt if fault == "Ctrl-C" else type(second))
        assert isinstance(second, anyreduce.CollectiveError)
        assert "stays failed" in str(afterwards)
        if backend == "shm":
            assert ("KeyboardInterrupt" if fault == "Ctrl-C" else "Lost rank 2") in str(second)
