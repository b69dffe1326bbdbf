"""An all-reduce over shm on two GPUs, or two ranks on one, for each reduction.

Real GPUs give times, beside the limit: one copy to pinned memory and one back, on each rank.
Simulated GPUs, whose times mean nothing, give counts of copies and waits.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import anyreduce
from anyreduce._cli.bench.report import size
from anyreduce._cli.bench.results import Timing
from anyreduce._cli.bench.workloads import AllReduceWorkload
from anyreduce._options import REDUCTIONS
from benchmarks.comparison import checked, interleave, print_table, require, show

SIZES = (4 << 10, 1 << 20, 25 << 20)
COUNTERS = ("device_to_host", "host_to_device", "duplex_copies", "syncs")


def each_group() -> Iterator[anyreduce.Group]:
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    for reduction in REDUCTIONS[1:]:
        with anyreduce.init("shm", "auto", reduction) as group:
            require(group.device.type == "cuda", "there is no GPU")
            yield group


def count() -> None:
    import simgpu

    rows = []
    for group in each_group():
        for nbytes in SIZES:
            ones = torch.ones(nbytes // 4, device=group.device)
            gpu = simgpu.physical_id(group.device)
            before = simgpu.counters()[gpu]
            group.all_reduce(ones)
            counts = [simgpu.counters()[gpu][name] - before[name] for name in COUNTERS]
            require(ones.eq(2).all(), "the sum")
            by_rank = group.all_gather(torch.tensor(counts)).T.tolist()
            rows.append([group.plan.reduction, size(nbytes), *(f"{a}, {b}" for a, b in by_rank)])
    if group.rank == 0:
        print_table(rows, ["Reduction", "Size", "Copies out", "Copies in", "Duplex", "Waits"])


def there_and_back(sums: AllReduceWorkload, nbytes: int) -> Callable[[], Timing]:
    pinned = torch.empty(nbytes // 4, pin_memory=True)

    def copy(tensor: Tensor) -> None:
        tensor.copy_(pinned.copy_(tensor, non_blocking=True), non_blocking=True)
        torch.cuda.synchronize()

    return functools.partial(sums.time, copy, growth=1.0)


def time() -> None:
    for group in each_group():
        for nbytes in SIZES:
            sums = AllReduceWorkload(nbytes, group)
            entries: dict[str, Callable[[], Timing]] = {
                group.plan.reduction: functools.partial(sums.time, group.all_reduce),
                "limit": there_and_back(sums, nbytes),
            }
            times = interleave({name: checked(each, group) for name, each in entries.items()}, 15)
            if group.rank == 0:
                show(size(nbytes), times, against="limit")


if __name__ == "__main__":
    anyreduce.launch(count if "SIMGPU_LIBRARY" in os.environ else time, nprocs=2)
