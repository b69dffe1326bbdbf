"""Background calls on a GPU. The host runs ahead of busy streams, so a missing wait shows.

On a card it shows as wrong values, and on simgpu as an error.
"""

import time
import weakref

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.machines import Host
from tests.support.processes import caught, run_ranks, wait_until

LARGE = 3_500_001  # Uses each slot of the buffer, and one again.
SETTINGS = [("shm", each) for each in ("sharded", "first_gpu", "cpu")] + [("gloo", "auto")]


def keep_busy(seconds=0.01):
    torch.cuda._sleep(int(seconds * 2e9))


def late(value, group, elements=LARGE):
    """A tensor that has its value only once the current stream has caught up."""
    tensor = torch.zeros(elements, device=group.device)
    keep_busy()
    return tensor.add_(value)


def holds(tensor, value):
    return bool(tensor.eq(value).all())


def it_waits_for_the_stream_of_the_caller(group):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = late(group.rank + 1, group)
        dist.all_reduce(tensor, async_op=True).wait()
        return holds(tensor, 3)


def each_waiter_has_its_own_stream_wait(group):
    right = []
    for wait in (
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()).wait(),
        lambda work: dist.barrier(),
        lambda work: torch.cuda.synchronize(),
    ):
        work = dist.all_reduce(tensor := late(group.rank + 1, group), async_op=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            wait(work)
            right.append(holds(tensor, 3))
    return all(right)


def a_callback_sees_the_result(group):
    work = dist.all_reduce(late(group.rank + 1, group), async_op=True)
    early = work.get_future().then(lambda done: done.value()[0] * 2)
    return holds(early.wait(), 6) and holds(early.then(lambda done: -done.value()).wait(), -6)


def a_completed_call_needs_no_wait(group):
    work = dist.all_reduce(tensor := late(group.rank + 1, group), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    return holds(tensor, 3)


def a_tensor_may_be_freed_while_its_call_is_in_flight(group):
    dist.all_reduce(tensor := late(1, group), async_op=True)
    alive = weakref.ref(tensor)
    del tensor
    wait_until(lambda: alive() is None)
    other = torch.full([LARGE], 7.0, device=group.device)
    dist.barrier()
    return holds(other, 7)


def a_blocking_call_comes_after_one_in_flight(group):
    dist.all_reduce(tensor := late(group.rank + 1, group, 5), async_op=True)
    return holds(group.all_reduce(tensor), 6)


def calls_keep_their_order_around_a_callback(group):
    tensor = late(group.rank + 1, group, 5)
    keep_busy(0.05)  # So that the callbacks are queued.
    first = dist.all_reduce(torch.zeros_like(tensor), async_op=True).get_future()
    dist.all_reduce(tensor, async_op=True)
    first.then(lambda _: dist.all_reduce(tensor))
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: None)
    return holds(group.all_reduce(tensor), 24)


def a_call_in_flight_comes_after_the_copies_of_a_blocking_one(group):
    with torch.cuda.stream(torch.cuda.Stream()):
        group.broadcast(tensor := late(group.rank + 1, group, 5))
    for _ in range(3):  # Until that slot of the buffer is used again.
        dist.all_reduce(torch.zeros(5), async_op=True)
    torch.cuda.synchronize()
    return holds(tensor, 1)


def a_blocking_call_orders_its_own_stream(group):
    with torch.cuda.stream(torch.cuda.Stream()):
        gathered = group.all_gather(group.all_reduce(late(group.rank + 1, group)))
        return holds(gathered, 3)


def a_transposed_tensor_travels_both_ways_at_once(group):
    values = torch.arange(1500 * 2400.0, device=group.device).view(1500, 2400)
    tensor = (values * late(1, group, 1)).t()
    dist.all_reduce(tensor, async_op=True).wait()
    return holds(tensor, 2 * values.t())


def the_work_of_a_direct_call_orders_any_stream(group):
    work = dist.group.WORLD.allreduce([tensor := late(group.rank + 1, group, 5)])
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        return holds(tensor, 3)


def it_returns_while_the_stream_of_the_caller_is_busy(group):
    tensor = torch.ones(LARGE, device=group.device)
    keep_busy(0.3)
    work = dist.all_reduce(tensor, async_op=True)
    returned_at_once = not torch.cuda.current_stream().query()
    work.wait()
    return returned_at_once and holds(tensor, 2)


def it_ends_while_later_work_of_the_caller_is_still_running(group):
    group.all_reduce(late(1, group, 5))  # Its last copy is on the caller's stream.
    work = dist.all_reduce(tensor := late(1, group), async_op=True)
    keep_busy(1.5)
    work.wait()
    return not torch.cuda.current_stream().query() and holds(tensor, 2)


def a_call_that_fails_leaves_no_copy_behind(group):
    work = dist.all_reduce(tensor := late(1, group, LARGE + group.rank), async_op=True)
    return "disagree" in str(caught(work.wait)) and holds(tensor.zero_(), 0)


CASES = [
    it_waits_for_the_stream_of_the_caller,
    each_waiter_has_its_own_stream_wait,
    a_callback_sees_the_result,
    a_completed_call_needs_no_wait,
    a_tensor_may_be_freed_while_its_call_is_in_flight,
    a_blocking_call_comes_after_one_in_flight,
    calls_keep_their_order_around_a_callback,
    a_call_in_flight_comes_after_the_copies_of_a_blocking_one,
    a_blocking_call_orders_its_own_stream,
    a_transposed_tensor_travels_both_ways_at_once,
    the_work_of_a_direct_call_orders_any_stream,
]
ONCE = [
    it_returns_while_the_stream_of_the_caller_is_busy,
    it_ends_while_later_work_of_the_caller_is_still_running,
]


def run_cases():
    failed = []
    for setting in SETTINGS:
        with anyreduce.init(setting[0], "auto", setting[1], timeout=60) as group:
            once = ONCE if setting == SETTINGS[0] else []
            for case in (*CASES, *once, a_call_that_fails_leaves_no_copy_behind):
                if not case(group):
                    failed.append((*setting, case.__name__))
                torch.cuda.synchronize()
    return failed


@pytest.mark.gpu
@pytest.mark.parametrize(
    "host",
    [Host(1, gloo="working"), pytest.param(Host(2, gloo="working"), marks=pytest.mark.exhaustive)],
    ids=["one_card", "two_cards"],
)
def test_calls_are_ordered_with_streams_and_hold_up_none(host):
    assert run_ranks(run_cases, 2, host=host) == [[], []]


def sum_in_two_rounds():
    with anyreduce.init("shm", "auto", "hierarchical", timeout=60) as group:
        dist.all_reduce(tensor := late(group.rank + 1, group), async_op=True).wait()
        return holds(tensor, 6)


@pytest.mark.gpu
def test_a_partial_sum_outlives_its_copy_to_the_host():
    assert run_ranks(sum_in_two_rounds, 3, host=Host(1)) == [True] * 3
