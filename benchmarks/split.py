"""split() on two GPUs beside one card, DDP, FSDP and Accelerate: time, peaks and bytes on the link.

Each contestant trains in new processes, and its loss is checked against the CPU's.
"""

import argparse
import dataclasses
import functools
import importlib.util
import logging
import math
import os
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import anyreduce
from anyreduce._cli.bench.report import duration
from anyreduce._cli.bench.workloads import seconds_of
from anyreduce._split.reports import size
from benchmarks.comparison import interleave, print_table, require, show

CARDS = [torch.device("cuda", index) for index in range(2)]
WARM_UP = 2
ADAM_PEAK = 5  # Times the weights: those, gradients, two moments, and its step's square roots.


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, rows: Tensor) -> Tensor:
        change: Tensor = self.down(self.up(rows).relu())
        return rows + change / 4


class Model(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = self.blocks(rows)
        return result.square().mean()


@dataclasses.dataclass(frozen=True)
class Job:
    width: int
    depth: int
    rows: int
    steps: int

    def batch(self) -> Tensor:
        return torch.randn(self.rows, self.width, generator=torch.Generator().manual_seed(1))

    def weight_bytes(self) -> int:
        return 4 * self.depth * self.width * (8 * self.width + 5)


@dataclasses.dataclass(frozen=True)
class Outcome:
    loss: float
    seconds: float
    peaks: list[int]
    sent: int | None  # By its cards, in a step. Only simulated ones count that.


def with_device_map(model: nn.Module) -> nn.Module:
    accelerate = importlib.import_module("accelerate")
    whole = {"no_split_module_classes": ["Block"]}
    limits = accelerate.utils.get_balanced_memory(model, **whole)
    places = accelerate.infer_auto_device_map(model, limits, **whole)
    return accelerate.dispatch_model(model, places)  # type: ignore[no-any-return]


def with_fsdp2(model: Model, group: anyreduce.Group) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module)
    return model


IN_ONE_PROCESS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "The first card": lambda model: model.to(CARDS[0]),
    "split()": anyreduce.split,
    "split(chunks=8)": functools.partial(anyreduce.split, chunks=8),
    **({"device_map": with_device_map} if importlib.util.find_spec("accelerate") else {}),
}
ON_TWO_RANKS: dict[str, Callable[[Model, anyreduce.Group], nn.Module]] = {
    "DDP": lambda model, group: group.wrap(model.to(group.device), gradient_as_bucket_view=True),
    "FSDP2": with_fsdp2,
}


def stepper(model: nn.Module, batch: Tensor) -> Callable[[], Tensor]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def bytes_sent() -> int | None:
    if "SIMGPU_LIBRARY" not in os.environ:
        return None
    return sum(card["bytes_sent"] for card in importlib.import_module("simgpu").counters())


def train(model: nn.Module, batch: Tensor, job: Job, cards: list[torch.device]) -> Outcome:
    step = stepper(model, batch)
    for _ in range(WARM_UP):
        step()
    for card in cards:
        torch.cuda.reset_peak_memory_stats(card)
    before = bytes_sent()
    seconds = statistics.median(seconds_of(step, *cards) for _ in range(job.steps))
    sent = None if before is None else ((bytes_sent() or 0) - before) // job.steps
    peaks = [torch.cuda.max_memory_allocated(card) for card in cards]
    return Outcome(step().item(), seconds, peaks, sent)


def contend(name: str, job: Job) -> Outcome:
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    model = Model(job.width, job.depth)
    if name in IN_ONE_PROCESS:
        return train(IN_ONE_PROCESS[name](model), job.batch().to(CARDS[0]), job, CARDS)
    with anyreduce.init("shm", "cuda") as group:
        share = job.batch().chunk(2)[group.rank].to(group.device)
        return train(ON_TWO_RANKS[name](model, group), share, job, [group.device])


def compare(job: Job) -> None:
    on_the_cpu = stepper(Model(job.width, job.depth), job.batch())
    right = [on_the_cpu() for _ in range(WARM_UP + job.steps + 1)][-1].item()
    rows: list[tuple[str, ...]] = []
    alone = None
    for name in [*IN_ONE_PROCESS, *(ON_TWO_RANKS if torch.distributed.is_available() else ())]:
        try:
            ranks = anyreduce.launch(contend, 1 if name in IN_ONE_PROCESS else 2, (name, job))
        except (torch.cuda.OutOfMemoryError, anyreduce.PlacementError):
            rows.append((name, "Does not fit"))
            continue
        loss, seconds = statistics.mean(r.loss for r in ranks), max(r.seconds for r in ranks)
        require(abs(loss / right - 1) < 1e-3, f"the loss under {name}")
        alone = alone if rows else seconds
        peaks = " + ".join(size(peak) for rank in ranks for peak in rank.peaks if peak)
        sent = [rank.sent / job.weight_bytes() for rank in ranks if rank.sent is not None]
        ratio = f"{seconds / alone:.2f}" if alone else ""
        rows.append((name, duration(seconds), ratio, peaks, f"{sum(sent):.3f}" if sent else ""))
    title = f"{size(job.weight_bytes())} of weights, {job.rows} rows"
    print_table(rows, [title, "Step", "Over the first card", "Peaks", "Sent, over the weights"])


def time_the_host(rounds: int) -> None:
    """The layers are so small that a step's time is all the host's."""
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    job = Job(width=8, depth=48, rows=8, steps=0)
    batch = job.batch().to(CARDS[0])
    steps = {
        n: stepper(put(Model(job.width, job.depth)), batch) for n, put in IN_ONE_PROCESS.items()
    }
    timers = {name: functools.partial(seconds_of, step, *CARDS) for name, step in steps.items()}
    times = interleave(timers, rounds)
    right, *losses = (step().item() for step in steps.values())
    require(all(abs(loss / right - 1) < 1e-3 for loss in losses), "a loss of the small model")
    show(f"The host's time, for {job.depth} small blocks", times, against="The first card")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["step", "host"])
    parser.add_argument("--width", type=int, default=128, help="on real cards, try 1024")
    parser.add_argument("--rows", type=int, default=256, help="on real cards, try 8192")
    parser.add_argument("--fill", type=float, help="the part of both cards that the model needs")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    if torch.cuda.device_count() < len(CARDS):
        parser.error("it needs two GPUs")
    job = Job(arguments.width, 28, arguments.rows, arguments.steps)
    if arguments.fill:
        memory = sum(torch.cuda.get_device_properties(card).total_memory for card in CARDS)
        depth = job.depth * arguments.fill * memory / (ADAM_PEAK * job.weight_bytes())
        job = dataclasses.replace(job, depth=math.ceil(depth))
    if arguments.only != "host":
        compare(job)
    if arguments.only != "step":
        time_the_host(10 * arguments.steps)


if __name__ == "__main__":
    main()
