"""How much of DDP's communication hides behind the backward pass, on two ranks.

On CPUs, each layer's backward sleeps, as the host does while a GPU computes. On GPUs it multiplies
matrices. A second table times one background all-reduce, beside a thread that is busy with Python.
"""

import argparse
import contextlib
import functools
import json
import logging
import platform
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import anyreduce
from anyreduce._cli.bench.results import Timing
from anyreduce._cli.bench.workloads import AllReduceWorkload, seconds_of, wrap_without_overlap
from benchmarks.comparison import Times, checked, interleave, require, show

LAYERS, LAYER_BYTES, LAYER_SECONDS = 8, 25 << 20, 0.02


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, model: "Model") -> Tensor:
        ctx.model = model
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        passed_on = gradients[0].clone()  # First, since cuBLAS wants a context on this thread.
        ctx.model.compute()
        return passed_on, ctx.model.gradient, None


class Model(nn.Module):
    """Each layer fills one bucket, with a gradient of this rank's own."""

    def __init__(
        self, group: anyreduce.Group, compute: Callable[[], object], layers: int = LAYERS
    ) -> None:
        super().__init__()
        self.compute = compute
        self.gradient = torch.full([LAYER_BYTES // 4], group.rank + 1.0, device=group.device)
        self.weights = nn.ParameterList(torch.zeros_like(self.gradient) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = Layer.apply(x, weight, self)  # type: ignore[no-untyped-call]
        return x


def computation(group: anyreduce.Group) -> Callable[[], object]:
    """Return what takes LAYER_SECONDS, while all ranks do it."""
    if group.device.type == "cpu":
        return functools.partial(time.sleep, LAYER_SECONDS)
    matrix = torch.randn(2048, 2048, device=group.device)

    def multiply(times: int) -> None:
        for _ in range(times):
            matrix @ matrix

    multiply(1)
    group.barrier()
    each = torch.tensor(seconds_of(lambda: multiply(100), group.device) / 100)
    return functools.partial(multiply, round(LAYER_SECONDS / float(group.all_reduce(each, "max"))))


def average(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Spares DDP its own division of each bucket, which the limit leaves out too."""
    work: Any = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
    mean: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return mean


def step_of(
    model: DistributedDataParallel, group: anyreduce.Group, gain: float
) -> Callable[[], Timing]:
    """Time a step. Gradients are not cleared, and each step must add `gain` to them."""
    ones, total = torch.ones(1, device=group.device), 0.0

    def step() -> Timing:
        nonlocal total
        group.barrier()
        seconds = seconds_of(lambda: model(ones).sum().backward(), group.device)
        group.barrier()
        total += gain
        return Timing(seconds, sum(int(w.grad.ne(total).sum()) for w in model.module.weights))

    return step


def time_steps(group: anyreduce.Group, gloo: Any, rounds: int) -> Times:
    compute, options = computation(group), {"gradient_as_bucket_view": True}
    models: dict[str, Any] = {
        "anyreduce": group.wrap(Model(group, compute), **options),
        "anyreduce, AVG in a hook": group.wrap(Model(group, compute), **options),
        "no overlap": wrap_without_overlap(group, Model(group, compute), **options),
        "Gloo": group.wrap(Model(group, compute), **options, process_group=gloo),
        "limit": group.wrap(Model(group, compute), **options),
    }
    models["anyreduce, AVG in a hook"].register_comm_hook(None, average)
    models["limit"].register_comm_hook(None, noop_hook)
    gains = dict.fromkeys(models, (group.world_size + 1) / 2) | {"limit": group.rank + 1}
    steps = {name: step_of(model, group, gains[name]) for name, model in models.items()}
    return interleave({name: checked(step, group) for name, step in steps.items()}, rounds)


@contextlib.contextmanager
def busy_with_python() -> Iterator[None]:
    busy = True

    def spin() -> None:
        while busy:
            pass

    (thread := threading.Thread(target=spin)).start()
    yield
    busy = False
    thread.join()


def time_background_calls(group: anyreduce.Group, gloo: Any, rounds: int) -> Times:
    sums = AllReduceWorkload(LAYER_BYTES, group)

    def time_one(over: Any, beside: Callable[[], Any]) -> Timing:
        seconds, ended = list[float](), queue.SimpleQueue[float]()

        def all_reduce(tensor: Tensor) -> None:
            with beside():
                started = time.perf_counter()
                work = dist.all_reduce(tensor, group=over, async_op=True)
                # Not wait(), which could run the call on this thread.
                work.get_future().then(lambda _: ended.put(time.perf_counter()))
                seconds.append(ended.get() - started)
            work.wait()

        wrong_values = sums.time(all_reduce).wrong_values
        return Timing(min(seconds), wrong_values)

    states: dict[str, Any] = {"idle": contextlib.nullcontext, "busy": busy_with_python}
    entries = {
        f"{name}, {state}": checked(functools.partial(time_one, over, beside), group)
        for name, over in [("anyreduce", None), ("Gloo", gloo)]
        for state, beside in states.items()
    }
    return interleave(entries, rounds)


def measure(device: str, rounds: int) -> dict[str, Any]:
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    with anyreduce.init("shm", device) as group:
        gloo = dist.new_group(backend="gloo")
        require(gloo.name() == "gloo", "the group to compare with is not Gloo's")
        return {
            "system": platform.system(),
            "torch": torch.__version__,
            "ranks": [[each.device, each.gpu_name] for each in group.plan.ranks],
            "reduction": group.plan.reduction,
            "steps": time_steps(group, gloo, rounds),
            "background calls": time_background_calls(group, gloo, rounds),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--save", type=Path, help="for every round's seconds, as JSON")
    arguments = parser.parse_args()
    results = anyreduce.launch(measure, nprocs=2, args=(arguments.device, arguments.rounds))[0]
    show(f"Step, {LAYERS} buckets of 25 MiB", results["steps"], against="limit")
    show("In the background, 25 MiB", results["background calls"], against="anyreduce, idle")
    if arguments.save:
        arguments.save.write_text(json.dumps(results) + "\n", "utf-8")


if __name__ == "__main__":
    main()
