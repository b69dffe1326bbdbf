"""Where each reduction sums, and how often it copies and waits, by simgpu's counters."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import anyreduce
from anyreduce._backends.shm.reducing import schedule
from tests.support.machines import Host, require_simgpu
from tests.support.processes import Job, run_ranks

NAMED = ("cpu", "first_gpu", "sharded", "hierarchical")
BUCKET, CHUNKS = 25 << 20, 7

pytestmark = pytest.mark.xdist_group("counts")


@given(st.sampled_from(NAMED), st.integers(1, 16), st.integers(0, 40))
def test_every_schedule_counts_each_rank_once_in_each_element(reduction, ranks, length):
    held = {rank: [[rank]] * length for rank in range(ranks)}
    for tasks in schedule(reduction, ranks).rounds:
        held = {
            task.worker: [
                [rank for source in task.sources for rank in held[source][element]]
                for element in range(length)[task.span(length)]
            ]
            for task in tasks
        }
        assert len(held) == len(tasks)
    assert [terms for share in held.values() for terms in share] == [list(range(ranks))] * length


def count(group, elements):
    import simgpu

    ones = torch.ones(elements, device=group.device)
    group.barrier()
    before = simgpu.counters()[group.rank]
    group.all_reduce(ones)
    after = simgpu.counters()[group.rank]
    assert ones.unique().tolist() == [group.world_size]
    return {name: after[name] - before[name] for name in after}


def count_each(reductions):
    counts = {}
    for reduction in reductions:
        with anyreduce.init("shm", "cuda", reduction) as group:
            counts[group.plan.reduction] = (
                count(group, 1024),
                count(group, BUCKET // 4),
            )
    return counts


@pytest.fixture(scope="module")
def counts():
    require_simgpu("only simulated GPUs count their work")
    reductions = ["cpu", "first_gpu", "auto", "hierarchical"]
    return run_ranks(count_each, 4, reductions, host=Host(4, distributed=False))


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("cpu", [0, 0, 0, 0]),
        ("first_gpu", [3, 0, 0, 0]),
        # Where a worker cannot sum into its own tensor, one more operator puts the result there.
        ("sharded", [3, 3, 4, 4]),
        ("hierarchical", [3, 0, 3, 0]),
    ],
)
def test_each_reduction_sums_where_it_says(counts, reduction, expected):
    assert [own[reduction][0]["ops"] for own in counts] == expected
    assert [own[reduction][1]["ops"] for own in counts] == [CHUNKS * n for n in expected]
    assert not any(size["peer_copies"] for own in counts for size in own[reduction])


@pytest.mark.parametrize(
    ("reduction", "chunks", "rounds"),
    [("cpu", 25, 1), ("first_gpu", CHUNKS, 1), ("sharded", CHUNKS, 1), ("hierarchical", CHUNKS, 2)],
)
def test_the_host_waits_once_for_each_chunk(counts, reduction, chunks, rounds):
    for own in counts:
        small, large = own[reduction]
        assert 1 <= small["syncs"] <= 1 + rounds
        assert chunks <= large["syncs"] <= chunks + rounds


@pytest.mark.parametrize("reduction", NAMED)
def test_a_large_tensor_travels_both_ways_at_once(counts, reduction):
    ranks = counts[1:] if reduction == "first_gpu" else counts  # Rank 0 sends only what it sums.
    assert all(own[reduction][1]["duplex_copies"] >= CHUNKS - 3 for own in ranks)


def is_idle_after_a_transfer_starts():
    """A copy to the host lands only once its stream has been waited for."""
    with anyreduce.init("shm", "cuda") as group:
        ones = torch.ones(1, device=group.device)
        copy = ones.to("cpu", non_blocking=True)
        work = dist.isend(ones[:0], 0) if group.rank else dist.irecv(ones[:0], 1)
        landed = copy.item() == 1
        work.wait()
        return landed


def test_send_and_recv_hand_a_tensor_to_another_thread_only_when_the_gpu_is_done():
    require_simgpu("only simulated GPUs are sure to be late")
    assert run_ranks(is_idle_after_a_transfer_starts, 2, host=Host(2, nccl="absent")) == [True] * 2


def add_up():
    with anyreduce.init("shm", "cuda") as group:
        return group.all_reduce(torch.ones(2_500_000, device=group.device)).unique().tolist()


def test_where_memory_cannot_be_pinned_plain_copies_are_used_and_it_says_so():
    with Job(add_up, host=Host(2, distributed=False, can_pin=False)) as job:
        job.start_ranks(2)
        assert job.results(2) == [[2], [2]]
        assert "cannot pin shared memory" in job.output()
