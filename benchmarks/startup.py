"""What start-up costs, and what one device pays for each step. Needs fork, and a working Gloo."""

import functools
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import anyreduce
from anyreduce._cli.bench.measuring import SMALL, SMALL_SHARE
from anyreduce._cli.bench.workloads import StepWorkload, Training
from anyreduce._launch.api import run_ranks
from anyreduce._rendezvous.environment import variables_for_ranks
from benchmarks.comparison import checked, interleave, require, show
from tests.support.pythons import virtual_environment

ROUNDS = 7


def stock(one: torch.Tensor) -> None:
    dist.init_process_group("gloo")
    dist.all_reduce(one)


def ours(backend: str, one: torch.Tensor) -> None:
    anyreduce.init(backend, "cpu").all_reduce(one)


def with_an_empty_cache(one: torch.Tensor) -> None:
    with tempfile.TemporaryDirectory() as os.environ["ANYREDUCE_CACHE_DIR"]:
        ours("gloo", one)


def until_the_first_sum(start: Callable[[torch.Tensor], None], ranks: int) -> float:
    """In new processes. They are forked, which leaves out the import of torch."""

    def time_it(rank: int) -> float:
        started = time.perf_counter()
        start(one := torch.ones(1))
        require(one.item() == ranks, "the first sum")
        return time.perf_counter() - started

    return max(run_ranks(time_it, variables_for_ranks(ranks), "fork"))


def environment(folder: Path, command: str) -> Path:
    """Make one that sees this one's packages, and run `anyreduce <command>` in it."""
    python: Path = virtual_environment(folder)
    subprocess.run([python, "-m", "anyreduce", command], check=True, capture_output=True)
    return python


def start_python(python: Path, is_enabled: bool) -> float:
    code = "import sys; sys.exit('_anyreduce_hook' in sys.modules)"
    started = time.perf_counter()
    require(subprocess.call([python, "-E", "-c", code]) == is_enabled, "whether the hook started")
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pythons = {
            name: functools.partial(
                start_python, environment(Path(folder, name), name), name == "enable"
            )
            for name in ("disable", "enable")
        }
        show("a Python without torch", interleave(pythons, 200), against="disable")

    torch.set_num_threads(1)
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    starts: dict[str, tuple[Callable[[torch.Tensor], None], int]] = {
        "stock Gloo": (stock, 2),
        "gloo, probe cached": (functools.partial(ours, "gloo"), 2),
        "gloo, first probe": (with_an_empty_cache, 2),
        "shm": (functools.partial(ours, "shm"), 2),
        "one device": (functools.partial(ours, "auto"), 1),
    }
    entries = {name: functools.partial(until_the_first_sum, *each) for name, each in starts.items()}
    show("start-up", interleave(entries, ROUNDS), against="stock Gloo")

    with anyreduce.init(device="cpu") as group:
        training = Training(SMALL, SMALL_SHARE, group.device)
        steps = {
            "bare": StepWorkload(training),
            "group.wrap": StepWorkload(training, group, group.wrap),
        }
        times = interleave({name: checked(each.time, group) for name, each in steps.items()}, 500)
        show("step on one device", times, against="bare")


if __name__ == "__main__":
    main()
