"""One suite for every backend. Each rank checks each result against a single-process reference."""

import functools
import hashlib
import random

import pytest
import torch

import anyreduce
from anyreduce._backends.registry import BACKENDS
from anyreduce._backends.shm import backend as shm
from anyreduce._tensors.arithmetic import combine
from tests.support.machines import CPU, ONE_GPU, Host
from tests.support.processes import caught, run_ranks

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
OPS = {
    **dict.fromkeys(FLOATS + INTEGERS, ("sum", "mean", "min", "max", "product")),
    torch.bool: ("sum", "min", "max", "product"),
    torch.complex64: ("sum", "mean"),
    torch.complex128: ("sum", "mean"),
}
LAYOUTS = {
    "plain": lambda tensor: tensor.clone(),
    "reversed": lambda tensor: _reverse(_reverse(tensor).contiguous()).clone(),
    "gapped": lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0],
}
# The last two span several slots of the shm buffer, and end in the middle of one.
SHAPES = [(), (0,), (3, 0), (1,), (7,), (5, 3), (2, 3, 4), (300_001,), (613, 431)]

NAMED = ("cpu", "first_gpu", "sharded", "hierarchical")
SETUPS = [
    ("none", 1, ONE_GPU, "cuda", ["auto"]),
    ("nccl", 2, Host(2, nccl="working"), "cuda", ["auto"]),
    ("gloo", 3, Host(gloo="working"), "cpu", ["auto"]),
    ("gloo", 2, Host(2, gloo="crashes-on-gpu"), "cuda", ["auto"]),
    *([("gloo", 2, ONE_GPU, "cuda:0", ["auto"])] if ONE_GPU.distributed else []),
    ("shm", 2, CPU, "cpu", ["auto"]),
    ("shm", 3, CPU, "cpu", NAMED),
    ("shm", 2, Host(1), "cuda:0", NAMED),
    ("shm", 5, Host(2, distributed=False), "auto", NAMED),
    *(
        pytest.param("shm", ranks, Host(2), "auto", NAMED, marks=pytest.mark.exhaustive)
        for ranks in (3, 4, 7, 10)
    ),
]


def setups_of_other_backends():
    """A newly registered backend is checked on CPUs, with each of its reductions."""
    others = (spec for spec in BACKENDS.values() if spec.name not in ("nccl", "shm", "gloo"))
    return [(spec.name, 2, CPU, "cpu", spec.reductions) for spec in others]


def _reverse(tensor):
    return tensor.permute(list(reversed(range(tensor.dim()))))


def values(seed, rank, shape, dtype):
    generator = torch.Generator().manual_seed(seed * 100 + rank)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    low, high = (0, 2) if dtype == torch.bool else (0, 200) if dtype == torch.uint8 else (-99, 100)
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def reference(tensors, op):
    dtype = tensors[0].dtype
    exact = dtype.is_floating_point or dtype.is_complex
    wide = torch.complex128 if dtype.is_complex else torch.float64 if exact else torch.int64
    stacked = torch.stack(tensors).to(wide)
    if op == "mean":
        return stacked.sum(0).div(len(tensors), rounding_mode=None if exact else "trunc").to(dtype)
    function = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}[op]
    return function(stacked, 0).to(dtype)


@functools.cache
def inputs(seed, ranks, shape, dtype):
    """Every layout and every reduction is given copies of the same ones."""
    return [values(seed, rank, shape, dtype) for rank in range(ranks)]


@functools.cache
def reduced(op, *which):
    return reference(inputs(*which), op)


def check_call(group, seed, call, dtype, shape, layout):
    """Returns a digest of the result's bits."""
    everyone = inputs(*(which := (seed, group.world_size, tuple(shape), dtype)))
    own = LAYOUTS[layout](everyone[group.rank].to(group.device))
    tolerance = {"rtol": 0, "atol": 0}
    if call == "all_gather":
        result, expected = group.all_gather(own), torch.stack(everyone)
    elif call == "broadcast":
        source = seed % group.world_size
        group.broadcast(own, src=source)
        result, expected = own, everyone[source]
    else:
        group.all_reduce(own, op=call)
        result, expected, tolerance = own, reduced(call, *which), {}
    assert result.device == group.device
    what = f"{call} of {dtype} {shape}, {layout}, seed {seed}"
    if not (result.dtype == dtype and result.cpu().equal(expected)):  # That is far quicker.
        torch.testing.assert_close(
            result.cpu(), expected, **tolerance, msg=lambda m: f"{what}: {m}"
        )
    flat = torch.empty(result.numel(), dtype=dtype).copy_(result.reshape(-1))
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()


def every_dtype_and_op(group):
    return [
        check_call(group, 1, call, dtype, (5, 3), "plain")
        for dtype, ops in OPS.items()
        for call in (*ops, "broadcast", "all_gather")
    ]


def every_shape_and_layout(group):
    return [
        check_call(group, 2, call, torch.float32, shape, layout)
        for shape in SHAPES
        for layout in LAYOUTS
        for call in ("mean", "broadcast", "all_gather")
    ]


def a_random_sequence(group):
    chance, digests = random.Random(0), []
    for seed in range(120):
        dtype = chance.choice(list(OPS))
        call = chance.choice([*OPS[dtype], "broadcast", "all_gather"])
        shape = [chance.choice([0, 1, 2, 3, 17, 64, 97]) for _ in range(chance.randrange(4))]
        with torch.inference_mode(chance.random() < 0.3):
            layout = chance.choice(list(LAYOUTS))
            digests.append(check_call(group, seed, call, dtype, shape, layout))
        if chance.random() < 0.2:
            group.barrier()
    return digests


def half_precision_accumulates_widely(group):
    large = torch.full((3,), 60000.0, dtype=torch.float16, device=group.device)
    assert group.all_reduce(large, "mean").tolist() == [60000.0] * 3


def tensors_larger_than_the_shared_buffer(group):
    return [
        check_call(group, 3, "mean", dtype, (elements,), "plain")
        for dtype, elements in [(torch.float64, 600_001), (torch.float16, 1_100_001)]
    ]


def ranks_with_tensors_on_different_devices(group):
    for elements in (5, 900_001):
        ones = torch.ones(elements, device=group.device if group.rank % 2 else "cpu")
        assert group.all_reduce(ones).unique().tolist() == [group.world_size]


def tensors_that_autograd_guards(group):
    total = group.world_size
    parameter = torch.nn.Parameter(torch.ones(2, device=group.device))
    assert group.all_reduce(parameter).tolist() == [total, total]
    with torch.inference_mode():
        made_there = torch.ones(2, device=group.device)
    assert group.all_reduce(made_there).tolist() == [total, total]
    assert not group.all_gather(parameter).is_inference()


def tensors_with_a_pending_conjugation(group):
    for elements in (3, 100_001):
        lazy = torch.full((elements,), 1 + 2j * group.rank).conj()
        total = group.world_size * (1 - 1j * (group.world_size - 1))
        assert group.all_reduce(lazy).eq(total).all()


def host_tensors_beside_the_gpu(group):
    gathered = group.all_gather(torch.tensor(group.rank))
    assert gathered.is_cpu
    assert gathered.tolist() == list(range(group.world_size))


def bad_arguments_leave_the_group_usable(group):
    ones = torch.ones(2, device=group.device)
    for words, call in {
        "Did you mean 'sum'": lambda: group.all_reduce(ones, "summ"),
        "not defined for torch.bool": lambda: group.all_reduce(ones.bool(), "mean"),
        "src=99 is not a rank": lambda: group.broadcast(ones, src=99),
        "this is a list": lambda: group.all_gather([1]),
        "Sparse": lambda: group.all_reduce(torch.ones(2).to_sparse()),
    }.items():
        error = caught(call)
        assert isinstance(error, anyreduce.OptionError), error
        assert words in str(error)
    assert group.all_reduce(ones, " SUM ").tolist() == [group.world_size] * 2


CHECKS = [
    every_dtype_and_op,
    every_shape_and_layout,
    a_random_sequence,
    half_precision_accumulates_widely,
    tensors_larger_than_the_shared_buffer,
    ranks_with_tensors_on_different_devices,
    tensors_that_autograd_guards,
    tensors_with_a_pending_conjugation,
    host_tensors_beside_the_gpu,
    bad_arguments_leave_the_group_usable,
]


def run_checks(backend, device, reductions):
    shm.slot_bytes_for = lambda schedule: 1 << 20  # So that smaller tensors cross several slots.
    results = []
    for reduction in reductions:
        with anyreduce.init(backend, device, reduction, timeout=60) as group:
            digests = {check.__name__: check(group) for check in CHECKS}
        results.append((group.plan, digests, str(caught(group.barrier))))
    return results


def assert_conforms(backend, world_size, host, device, reductions):
    results = run_ranks(run_checks, world_size, backend, device, reductions, host=host)
    assert_agree(results, backend, reductions)


def assert_agree(results, backend, reductions):
    first, *others = results
    assert others == [first] * len(others)
    for reduction, (plan, _, after_closing) in zip(reductions, first, strict=True):
        assert plan.backend == backend
        assert reduction in ("auto", plan.reduction)
        assert "This group is closed" in after_closing


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "world_size", "host", "device", "reductions"),
    SETUPS + setups_of_other_backends(),
    ids=lambda value: "+".join(value) if isinstance(value, list | tuple) else str(value),
)
def test_results_match_one_process_and_all_ranks_hold_the_same_bits(
    backend, world_size, host, device, reductions
):
    assert_conforms(backend, world_size, host, device, reductions)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int16])
@pytest.mark.parametrize("op", ["mean", "max"])
def test_a_sum_has_the_same_bits_with_any_number_of_threads(dtype, op):
    threads, results = torch.get_num_threads(), []
    try:
        for number in (1, 2):
            torch.set_num_threads(number)
            parts = [values(4, rank, (331, 300), dtype) for rank in range(3)]
            expected = reference(parts, op)
            combine(parts, op, out=parts[1])
            torch.testing.assert_close(parts[1], expected)
            results.append(parts[1])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
