"""Other people's torch.distributed calls, unchanged, over our backends."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torchmetrics

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import caught, run_ranks, wait_until

RANKS = 3
LONG = 400_003  # Several slots of the shm buffer.


def part(sender, receiver=0, length=LONG):
    return torch.arange(length, dtype=torch.float32) % 97 + 1000 * sender + 100 * receiver


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def reductions(rank, device):
    total = sum(part(sender) for sender in range(RANKS))
    tensor = part(rank).to(device)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    same(tensor, total)
    same(work.get_future().wait()[0], total)

    tensor = part(rank).to(device)
    wait_until(dist.all_reduce(tensor, async_op=True).is_completed)
    same(tensor, total)

    tensor = part(rank).to(device)
    dist.reduce(tensor, dst=1)
    same(tensor, total if rank == 1 else part(rank))

    for op, expected in [(dist.ReduceOp.AVG, -2), (dist.ReduceOp.BOR, -1), (dist.ReduceOp.MIN, -4)]:
        number = torch.tensor([-1, -2, -4][rank], device=device)
        dist.all_reduce(number, op)
        assert number.item() == expected

    inputs = [part(rank, receiver).to(device) for receiver in range(RANKS)]
    listed, single = torch.empty(2, LONG, device=device)
    dist.reduce_scatter(listed, inputs)
    dist.reduce_scatter_tensor(single, torch.cat(inputs))
    same([listed, single], [sum(part(sender, rank) for sender in range(RANKS))] * 2)


def movements(rank, device):
    everyone = [part(sender) for sender in range(RANKS)]
    own = everyone[rank].to(device)

    def blanks(lengths=(LONG,) * RANKS):
        return [torch.zeros(length, device=device) for length in lengths]

    dist.all_gather(gathered := blanks(), own)
    same(gathered, everyone)
    dist.all_gather(uneven := blanks([0, 1, 2]), own[:rank])
    same(uneven, [everyone[sender][:sender] for sender in range(RANKS)])
    dist.all_gather_into_tensor(joined := torch.cat(blanks()), own)
    same(joined, torch.cat(everyone))
    dist.gather(own, gathered := blanks() if rank == 2 else None, dst=2)
    same(gathered, everyone if rank == 2 else None)
    dealt = [tensor.to(device) for tensor in everyone] if rank == 1 else None
    dist.scatter(received := blanks()[0], dealt, src=1)
    same(received, everyone[rank])

    def length(sender, receiver):
        return 100_000 * sender * receiver + sender

    inputs = [part(rank, to, length(rank, to)).to(device) for to in range(RANKS)]
    expected = [part(sender, rank, length(sender, rank)) for sender in range(RANKS)]
    lengths = [len(tensor) for tensor in expected]
    dist.all_to_all(outputs := blanks(lengths), inputs)
    same(outputs, expected)
    joined = torch.cat(blanks(lengths))
    dist.all_to_all_single(joined, torch.cat(inputs), lengths, [len(tensor) for tensor in inputs])
    same(joined, torch.cat(expected))


def coalesced(rank, device):
    lengths = 5, LONG
    owns = [part(rank, 0, length).to(device) for length in lengths]
    everyone = [[part(sender, 0, length) for length in lengths] for sender in range(RANKS)]
    gathered = [[torch.zeros_like(own) for own in owns] for _ in range(RANKS)]
    dist.all_gather_coalesced(gathered, owns, async_op=True).wait()
    same(gathered, everyone)
    assert "2 outputs for each rank" in str(caught(dist.all_gather_coalesced, [owns[:1]], owns))

    totals = [sum(parts) for parts in zip(*everyone, strict=True)]
    for named in (None, device):
        tensors = [own.clone() for own in owns]
        with dist._coalescing_manager(device=named, async_ops=True) as calls:
            for tensor in tensors:
                dist.all_reduce(tensor)
        calls.wait()
        same(tensors, totals)

    received = torch.zeros(LONG, device=device)
    with dist._coalescing_manager(device=device, async_ops=True) as calls:
        dist.irecv(received, (rank - 1) % RANKS)
        dist.isend(owns[1], (rank + 1) % RANKS)
    calls.wait()
    same(received, part((rank - 1) % RANKS))


def premultiplied(rank, device):
    length = 1_100_000  # More than it scales at a time.
    for factor in (rank + 0.5, torch.tensor([rank + 0.5], device=device)):
        op = dist._make_nccl_premul_sum(factor)
        totals = [
            sum((sender + 0.5) * part(sender, to, length) for sender in range(RANKS))
            for to in range(RANKS)
        ]
        inputs = [part(rank, to, length).to(device) for to in range(RANKS)]
        dist.reduce_scatter(output := torch.empty_like(inputs[0]), inputs, op, async_op=True).wait()
        same(output, totals[rank])
        dist.reduce(inputs[0], 1, op)
        same(inputs[0], totals[0] if rank == 1 else part(rank, 0, length))
        dist.all_reduce(inputs[2], op)
        same(inputs[1:], [part(rank, 1, length), totals[2]])
    assert "not defined for torch.int64" in str(caught(dist.all_reduce, torch.tensor([1]), op))


def sparse(rank, device):
    device = "cpu" if "SIMGPU_LIBRARY" in os.environ else device  # simgpu has no sparse tensors.

    def rows(sender, dtype):  # Rank 0 has none, and rank 2 has one twice.
        dense = torch.arange(1.0, 2 * sender + 1, dtype=dtype).view(sender, 2)
        indices = torch.tensor([[3, 3][:sender]], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, dense, (5, 2), check_invariants=True).to(device)

    for dtype in (torch.float32, torch.bfloat16):
        dist.all_reduce(tensor := rows(rank, dtype), async_op=True).wait()
        same(tensor.to_dense(), sum(rows(sender, dtype).to_dense() for sender in range(RANKS)))
        assert (tensor.is_coalesced(), tensor._nnz()) == (True, 1)
        tensor.mul_(2)  # As an optimizer may.
    dist.all_reduce(tensor := rows(0, torch.float32))
    assert tensor._nnz() == 0
    assert "sparse tensors" in str(caught(dist.all_reduce, tensor, dist.ReduceOp.MAX))


def of_some_releases(rank, device):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    backend = dist.group.WORLD._get_backend(device)
    assert backend.supports_time_estimate is backend.supports_tensor_alloc(device) is False
    aborted = dist.new_group()
    dist.barrier(aborted, async_op=True).wait()
    dist.barrier()
    aborted._start_coalescing(device)  # As a DeviceMesh aborts its groups.
    aborted.abort()
    aborted._end_coalescing(device)
    if hasattr(dist, "gather_single"):
        dist.monitored_barrier()
        gathered = torch.zeros(RANKS, 5, device=device) if rank == 1 else None
        dist.gather_single(part(rank, 0, 5).to(device), gathered, dst=1)
        if rank == 1:
            same(gathered, torch.stack([part(sender, 0, 5) for sender in range(RANKS)]))


def objects(rank, device):
    dist.all_gather_object(gathered := [None] * RANKS, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(held := [{"from": rank}], src=2)
    assert held == [{"from": 2}]
    dist.gather_object(rank, gathered := [None] * RANKS if rank == 0 else None, dst=0)
    assert gathered == ([0, 1, 2] if rank == 0 else None)
    dist.scatter_object_list(received := [None], ["a", "b", "c"], src=0)
    assert received == ["abc"[rank]]


def point_to_point(rank, device):
    ahead, behind = (rank + 1) % RANKS, (rank - 1) % RANKS
    first, second = torch.zeros(2, LONG, device=device)
    # All send before any receives, and the tags are taken in the other order.
    sends = [dist.isend(part(rank, tag).to(device), ahead, tag=tag) for tag in (1, 2)]
    dist.barrier()
    dist.recv(second, behind, tag=2)
    dist.recv(first, behind, tag=1)
    for send in sends:
        send.wait()
    same([first, second], [part(behind, 1), part(behind, 2)])

    receiving = dist.irecv(first, behind, tag=3)
    assert not receiving.is_completed()
    dist.barrier()  # No rank has sent yet.
    sending = dist.isend(part(rank, 3).to(device), ahead, tag=3)
    receiving.wait()
    assert receiving.is_completed()
    same(first, part(behind, 3))
    sending.wait()

    operations = [dist.P2POp(dist.irecv, first, ahead), dist.P2POp(dist.isend, second, behind)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(first, part(rank, 2))

    if rank == 0:
        for _ in range(RANKS - 1):
            sender = dist.recv(first)
            same(first, part(sender))
    else:
        dist.send(part(rank).to(device), 0)


def subgroups(rank, device):
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    tensor = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(tensor, group=alone if rank == 1 else pair)
    assert tensor.item() == (2 if rank == 1 else 4)
    if rank != 1:
        dist.broadcast(tensor.fill_(rank), src=2, group=pair)
        assert tensor.item() == 2
        dist.destroy_process_group(pair)
    dist.barrier()


def metrics(rank, device):
    metric = torchmetrics.CatMetric().to(device)
    metric.update(torch.full((rank + 1,), float(rank), device=device))
    assert metric.compute().tolist() == [0, 1, 1, 2, 2, 2]


def use_everything(backend):
    with anyreduce.init(backend, timeout=60) as group:
        for calls in (reductions, movements, objects, point_to_point, subgroups, metrics):
            calls(group.rank, group.device)
        for calls in (coalesced, premultiplied, sparse, of_some_releases):
            calls(group.rank, group.device)
        dist.destroy_process_group()
        closed = caught(group.barrier)
        with anyreduce.init(backend, timeout=60) as again:
            group.close()  # Must leave the new default group alone.
            subgroups(again.rank, again.device)
            mismatch = caught(
                dist.all_reduce, torch.ones(4, dtype=torch.int32 if again.rank else None)
            )
    return closed, mismatch, dist.is_initialized()


@pytest.mark.parametrize(
    ("backend", "host"),
    [
        ("shm", CPU),
        ("shm", Host(3, nccl="absent", gloo="no-transport")),
        pytest.param("shm", Host(1), marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
        # Where there is no simulator, the real Gloo of that platform.
        (
            "gloo",
            Host(3, gloo="crashes-on-gpu") if sys.platform == "linux" else Host(gloo="working"),
        ),
    ],
    ids=str,
)
def test_every_call(backend, host):
    for closed, mismatch, still_open in run_ranks(use_everything, RANKS, backend, host=host):
        assert "This group is closed" in str(closed)
        assert isinstance(mismatch, anyreduce.CollectiveError)
        assert "rank 0: all_reduce (sum) of 4 x float32" in str(mismatch)
        assert "rank 1 and rank 2: all_reduce (sum) of 4 x int32" in str(mismatch)
        assert not still_open
