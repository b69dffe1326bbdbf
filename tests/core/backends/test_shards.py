"""All-gather and reduce-scatter, which a sharded model calls for every layer."""

import pytest
import torch
import torch.distributed as dist

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import run_ranks

SEVERAL_CHUNKS = 2_200_002  # In float32, more than the largest slot holds.
LAYOUTS = {
    "dense": lambda values: values.clone(),
    "strided": lambda values: torch.stack([values, values], -1)[..., 0],
    "transposed": lambda values: values.view(2, -1).t().contiguous().t(),
    "conjugated": lambda values: values.conj().resolve_conj().conj(),
}
CASES = [
    (torch.float32, "dense", SEVERAL_CHUNKS),
    (torch.float32, "transposed", SEVERAL_CHUNKS),
    (torch.float32, "dense", 0),
    (torch.bfloat16, "dense", 6),
    (torch.int64, "strided", 6),
    (torch.complex64, "conjugated", 6),
]


def shard(sender, receiver, length, dtype):
    values = (torch.arange(length) % 7 + 8 * sender + 3 * receiver).to(dtype)
    return values * (1 + 1j) if dtype.is_complex else values


def late(tensor):
    """A GPU's result is yet to come when the collective is called."""
    if tensor.is_cuda:
        torch.cuda._sleep(10**7)
    return tensor.add_(0)


def exchange(group, dtype, layout, length, async_op):
    rank, ranks = group.rank, range(group.world_size)

    def laid_out(values):
        return late(LAYOUTS[layout](values.to(group.device)))

    def finish(work):
        if async_op:
            work.wait()

    def check(found, expected):
        torch.testing.assert_close(found.cpu().flatten(), expected, rtol=0, atol=0)

    total = sum(shard(sender, rank, length, dtype) for sender in ranks)
    for into in (None, rank, (rank + 1) % len(ranks)):  # Or over one of its own inputs.
        inputs = [laid_out(shard(rank, receiver, length, dtype)) for receiver in ranks]
        output = laid_out(torch.zeros_like(total)) if into is None else inputs[into]
        finish(dist.reduce_scatter(output, inputs, async_op=async_op))
        check(output, total)
        for receiver in set(ranks) - {into}:
            check(inputs[receiver], shard(rank, receiver, length, dtype))
        if layout == "conjugated":  # torch's all_gather refuses it.
            continue

        outputs = [laid_out(shard(rank, 9, length, dtype)) for _ in ranks]
        own = laid_out(shard(rank, 9, length, dtype)) if into is None else outputs[into]
        finish(dist.all_gather(outputs, own, async_op=async_op))
        for sender in ranks:
            check(outputs[sender], shard(sender, 9, length, dtype))


def extra_gpu_memory(group, mebibytes):
    whole = torch.ones(group.world_size, mebibytes << 18, device=group.device)
    torch.cuda.reset_peak_memory_stats()
    dist.reduce_scatter_tensor(whole[group.rank], whole.view(-1), dist.ReduceOp.AVG)
    dist.all_gather_into_tensor(whole.view(-1), whole[group.rank])
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert whole.eq(1).all()
    return extra


def exchange_everything(backend, reduction):
    with anyreduce.init(backend, reduction=reduction, timeout=60) as group:
        for index, case in enumerate(CASES):
            exchange(group, *case, async_op=bool(index % 2))
        return extra_gpu_memory(group, 32) if group.device.type == "cuda" else 0


@pytest.mark.parametrize(
    ("backend", "reduction", "ranks", "host"),
    [
        ("shm", "cpu", 2, CPU),
        pytest.param("shm", "sharded", 3, Host(1), marks=pytest.mark.gpu),
        pytest.param("shm", "cpu", 2, Host(1), marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
        ("gloo", "cpu", 2, Host(gloo="working")),
    ],
    ids=str,
)
def test_any_layout_in_place_or_not_and_no_whole_copy(backend, reduction, ranks, host):
    for extra in run_ranks(exchange_everything, ranks, backend, reduction, host=host):
        assert extra <= 16 << 20
