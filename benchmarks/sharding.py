"""What FSDP saves and what it costs, on two ranks over shm: memory, its collectives, and overlap.

On CPUs, memory is the whole process's, and computation is a sleep, as for the host of a GPU.
"""

import argparse
import functools
import logging
import statistics
import sys
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import anyreduce
from anyreduce._cli.bench.report import duration
from anyreduce._cli.bench.results import Timing
from anyreduce._cli.bench.workloads import seconds_of
from benchmarks.comparison import Times, checked, interleave, print_table, require, show
from benchmarks.overlap import LAYER_BYTES, LAYERS, Model, computation

WIDTH, DEPTH, STEPS, BATCH = 2048, 24, 4, 16


def with_fsdp1(model: nn.Module, group: anyreduce.Group) -> nn.Module:
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=group.device)


def with_fsdp2(model: nn.Module, group: anyreduce.Group) -> nn.Module:
    mesh = init_device_mesh(group.device.type, (group.world_size,))
    for module in (*(each for each in model.children() if list(each.parameters())), model):
        fully_shard(module, mesh=mesh)
    return model


WRAPS: dict[str, Callable[[nn.Module, anyreduce.Group], nn.Module]] = {
    "DDP": lambda model, group: group.wrap(model.to(group.device)),
    "DDP, bucket views": lambda model, group: group.wrap(
        model.to(group.device), gradient_as_bucket_view=True
    ),
    "FSDP1": with_fsdp1,
    "FSDP2": with_fsdp2,
}


def opened(device: str) -> anyreduce.Group:
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    return anyreduce.init("shm", device)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def train(name: str, device: str) -> tuple[int, float, float]:
    """Return the peak of memory, the time of a step, and the last loss."""
    with opened(device) as group:
        torch.manual_seed(0)
        layers = (each for _ in range(DEPTH) for each in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
        model = WRAPS[name](nn.Sequential(*layers), group)
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        targets = torch.randn(group.world_size, BATCH, WIDTH)[group.rank].to(group.device)
        losses = []

        def step() -> None:
            losses.append(nn.functional.mse_loss(model(targets), targets))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

        seconds = [seconds_of(step, group.device) for _ in range(STEPS)]
        require(losses[-1] < losses[0], f"the loss did not fall under {name}")
        return peak_bytes(group.device), statistics.median(seconds[1:]), losses[-1].item()


def show_memory(device: str) -> None:
    found = {name: anyreduce.launch(train, 2, (name, device)) for name in WRAPS}
    peaks = {name: max(peak for peak, _, _ in ranks) for name, ranks in found.items()}
    rows = []
    for name, ((_, seconds, loss), _) in found.items():
        require(abs(loss - found["DDP"][0][2]) < 1e-4, f"the loss under {name}")
        ratios = [f"{peaks[name] / peaks[ddp]:.2f}" for ddp in list(WRAPS)[:2]]
        rows.append((name, f"{peaks[name] >> 20} MiB", *ratios, duration(seconds)))
    title = f"Adam, {DEPTH * WIDTH * (WIDTH + 1) / 1e6:.0f}M parameters"
    print_table(rows, [title, "Peak on a rank", "Over DDP", "Over bucket views", "Step"])


class Collective:
    """An all-gather or a reduce-scatter, whose whole tensor has LAYER_BYTES."""

    def __init__(self, name: str, group: anyreduce.Group) -> None:
        self._group, ranks = group, group.world_size
        pattern = torch.arange(LAYER_BYTES // 4, device=group.device).remainder(251).float()
        own = pattern.chunk(ranks)[group.rank]
        self._function: Callable[..., Any]
        if name == "all-gather":
            self._function, self._input, self._expected = dist.all_gather_into_tensor, own, pattern
        else:
            self._function, self._input = dist.reduce_scatter_tensor, pattern * (group.rank + 1)
            self._expected = own * sum(range(ranks + 1))
        self._output = torch.empty_like(self._expected)

    def call(self, **options: Any) -> Any:
        return self._function(self._output, self._input, **options)

    def time(self, work: Callable[[], object]) -> Timing:
        self._output.fill_(-1)
        self._group.barrier()
        seconds = seconds_of(work, self._group.device)
        self._group.barrier()
        return Timing(seconds, int(self._output.ne(self._expected).sum()))

    def extra_bytes(self, **options: Any) -> int:
        """Return the most that a call allocates: on a GPU in all, and on the host at once."""
        if (device := self._group.device).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self.call(**options)
            return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        with torch.profiler.profile(profile_memory=True) as profile:
            self.call(**options)
        return int(max(0, *(event.self_cpu_memory_usage for event in profile.events() or ())))


def time_collective(name: str, group: anyreduce.Group, gloo: Any, rounds: int) -> dict[str, Any]:
    collective, compute = Collective(name, group), computation(group)

    def beside_computation() -> None:
        work = collective.call(async_op=True)
        compute()
        work.wait()

    def timed(**works: Callable[[], object]) -> Times:
        timings = {name: functools.partial(collective.time, work) for name, work in works.items()}
        return interleave({name: checked(each, group) for name, each in timings.items()}, rounds)

    return {
        "alone": timed(anyreduce=collective.call, Gloo=lambda: collective.call(group=gloo)),
        "beside": timed(beside=beside_computation, after=lambda: (collective.call(), compute())),
        "extra": [collective.extra_bytes(), collective.extra_bytes(group=gloo)],
    }


def time_fsdp_steps(group: anyreduce.Group, gloo: Any, rounds: int) -> Times:
    """Time FSDP2 on layers whose only work is in the backward pass."""
    compute, ones = computation(group), torch.ones(1, device=group.device)

    def step_over(process_group: Any) -> Callable[[], Timing]:
        mesh = dist.DeviceMesh.from_group(process_group, group.device.type)
        model = nn.Sequential(*(Model(group, compute, layers=1) for _ in range(LAYERS)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

        def step() -> Timing:
            model.zero_grad()
            group.barrier()
            seconds = seconds_of(lambda: model(ones).sum().backward(), group.device)
            gradients: list[Any] = [each.grad for each in model.parameters()]
            mean = (group.world_size + 1) / 2
            return Timing(seconds, sum(int(g.to_local().ne(mean).sum()) for g in gradients))

        return step

    steps = {"anyreduce": step_over(dist.group.WORLD), "Gloo": step_over(gloo)}
    return interleave({name: checked(step, group) for name, step in steps.items()}, rounds)


def measure(device: str, rounds: int) -> tuple[dict[str, Any], Times]:
    with opened(device) as group:
        gloo = dist.new_group(backend="gloo")
        require(gloo.name() == "gloo", "the group to compare with is not Gloo's")
        names = "all-gather", "reduce-scatter"
        collectives = {name: time_collective(name, group, gloo, rounds) for name in names}
        return collectives, time_fsdp_steps(group, gloo, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", choices=["memory", "speed"])
    arguments = parser.parse_args()
    if arguments.only != "speed":
        show_memory(arguments.device)
    if arguments.only == "memory":
        return
    collectives, steps = anyreduce.launch(measure, 2, (arguments.device, arguments.rounds))[0]
    for name, found in collectives.items():
        show(f"{name}, 25 MiB", found["alone"], against="anyreduce")
        show(f"20 ms of computation, and {name}", found["beside"], against="after")
    rows = [
        (name, *(f"{nbytes / 2**20:.1f} MiB" for nbytes in found["extra"]))
        for name, found in collectives.items()
    ]
    print_table(rows, ["Allocated by a call", "anyreduce", "Gloo"])
    show(f"FSDP2's step, {LAYERS} layers of 25 MiB", steps, against="anyreduce")


if __name__ == "__main__":
    main()
