"""DDP's buckets, and comm hooks, go on beside the backward pass."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.utils.checkpoint import checkpoint

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import caught, run_ranks, wait_until

WIDTH = 384  # In float64, a layer is over 1 MiB.
on_each_backend = pytest.mark.parametrize(
    ("backend", "host"),
    [
        ("shm", CPU),
        ("gloo", Host(gloo="working")),
        pytest.param("shm", Host(1), marks=pytest.mark.gpu),
        pytest.param("gloo", Host(1, gloo="working"), marks=pytest.mark.gpu),
    ],
    ids=str,
)


class Layers(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH).double() for _ in range(4))
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            x = (checkpoint(layer, x, use_reentrant=True) if self.reentrant else layer(x)).tanh()
        return x


def batch(rank, device):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(4, WIDTH, generator=generator).double().to(device).requires_grad_()


def gradients(model, inputs, steps=1):
    for _ in range(steps):  # DDP forms its buckets after the first.
        model.zero_grad()
        model(inputs).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu()


def in_two_halves(_, bucket):
    """The first call's callback waits for the second, which is queued behind it."""
    halves = bucket.buffer().div_(2).chunk(2)
    first, second = (dist.all_reduce(half, async_op=True).get_future() for half in halves)
    return first.then(lambda _: (second.wait(), bucket.buffer())[1])


def with_a_second_call(_, bucket):
    """As PowerSGD does, the callback makes a call of its own, which later buckets must not pass."""

    def average_again(done):
        mean = done.value()[0].div_(4)
        return dist.all_reduce(mean, async_op=True).get_future().wait()[0]

    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average_again)


HOOKS = {
    "none": None,
    "all-reduce": default_hooks.allreduce_hook,
    "two halves": in_two_halves,
    "a second call": with_a_second_call,
}


def overlap_and_hooks(backend):
    with anyreduce.init(backend, timeout=60) as group:
        device, own = group.device, batch(group.rank, group.device)
        whole = gradients(Layers().to(device), torch.cat([batch(0, device), batch(1, device)]))

        def wrap(hook=None, state=None, reentrant=False, **options):
            model = group.wrap(Layers(reentrant).to(device), bucket_cap_mb=1, **options)
            if hook:
                model.register_comm_hook(state, hook)
            return model

        for name, hook in HOOKS.items():
            gradients(model := wrap(hook), own, steps=2)
            # Rank 1 begins only when rank 0 has gone past all buckets but the last.
            passed = Path(f"passed {name}")
            if group.rank == 0:
                first = model.module.layers[0]
                first.register_full_backward_pre_hook(lambda *_, passed=passed: passed.touch())
            else:
                wait_until(passed.exists)
            torch.testing.assert_close(gradients(model, own), whole)

        for options in ({"reentrant": True}, {"static_graph": True}):
            torch.testing.assert_close(gradients(wrap(**options), own, steps=3), whole)
        found = gradients(wrap(default_hooks.fp16_compress_hook), own, steps=2)
        torch.testing.assert_close(found, whole, rtol=0.01, atol=1e-6)
        state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2, min_compression_rate=1)
        # With it, torch's hook frees a tensor that its callback's stream still reads.
        state.use_error_feedback = device.type == "cpu"
        compressed = gradients(wrap(powerSGD_hook.powerSGD_hook, state), own, steps=4)
        torch.testing.assert_close(compressed, whole, rtol=0.01, atol=1e-5)  # Of rank 8 anyway.
        return compressed


@on_each_backend
def test_the_backward_pass_goes_on_before_the_other_rank_has_come(backend, host):
    first, second = run_ranks(overlap_and_hooks, 2, backend, host=host)
    assert torch.equal(first, second)


def join_with_unused_parameters():
    with anyreduce.init("shm", timeout=60) as group:
        model = group.wrap(Layers(), find_unused_parameters=True, bucket_cap_mb=1)
        with model.join():
            found = gradients(model, own := batch(0, "cpu"), steps=1 + 2 * group.rank)
        alone = gradients(Layers(), own)
        torch.testing.assert_close(found, alone / 2 if group.rank else alone)


def test_a_rank_that_has_joined_answers_the_buckets_of_the_other():
    assert run_ranks(join_with_unused_parameters, 2) == [None, None]


def compress_to_bfloat16():
    with anyreduce.init("shm") as group:
        model = group.wrap(torch.nn.Linear(1, 1, bias=False).to(group.device))
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        model(torch.tensor([1.001 + group.rank], device=group.device)).backward()
        return model.module.weight.grad.item()


def test_torchs_bfloat16_hook_needs_no_nccl():
    assert run_ranks(compress_to_bfloat16, 2) == [1.5, 1.5]


def lose_a_rank(backend):
    errors = []
    for hook in HOOKS.values():
        with anyreduce.init(backend, timeout=60) as group:
            # Of one bucket, so that no later call can be what raises.
            model = group.wrap(Layers().layers[0].to(group.device))
            if hook:
                model.register_comm_hook(None, hook)
            gradients(model, own := batch(0, group.device), steps=2)
            if group.rank == 0:
                errors.append(caught(gradients, model, own))
    return errors


@pytest.mark.parametrize(("backend", "host"), on_each_backend.args[1][:3], ids=str)
def test_backward_raises_our_own_error_for_a_lost_rank(backend, host):
    errors, _ = run_ranks(lose_a_rank, 2, backend, host=host)
    assert [type(error) for error in errors] == [anyreduce.CollectiveError] * len(HOOKS)


def profile():
    with anyreduce.init("shm") as group:
        model = group.wrap(Layers().to(group.device), bucket_cap_mb=1)
        gradients(model, own := batch(0, group.device), steps=2)
        ones = torch.ones(3, device=group.device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            group.broadcast(ones)
            dist.all_gather([ones.clone(), ones.clone()], ones, async_op=True).wait()
            if group.rank == 0:
                model.module.layers[0].register_full_backward_pre_hook(
                    lambda *_: Path("passed").touch()
                )
            else:
                wait_until(Path("passed").exists)
            gradients(model, own)
        profiler.export_chrome_trace(trace := f"trace-{group.rank}.json")
        events = json.loads(Path(trace).read_text("utf-8"))["traceEvents"]
        ours = [each for each in events if each.get("name", "").startswith("anyreduce:")]
        return sorted((each["ts"], each["ts"] + each["dur"], each["name"]) for each in ours)


@pytest.mark.parametrize("host", [CPU, pytest.param(Host(1), marks=pytest.mark.gpu)], ids=str)
def test_collectives_appear_by_name_in_a_trace(host):
    spans, _ = run_ranks(profile, 2, host=host)
    names = [name.removeprefix("anyreduce:") for *_, name in spans]
    assert names[:3] == ["broadcast", "all_gather", "wait"]
    first, second, *_ = (each for each in spans if each[2] == "anyreduce:all_reduce")
    assert first[1] > second[0]  # A bucket's span lasts until the other rank has answered.
