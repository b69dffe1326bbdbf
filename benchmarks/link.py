"""The bytes that cross between two hosts in network namespaces. Needs the tests' packages."""

import os
from typing import Any

import torch

import anyreduce
from benchmarks.comparison import print_table, require
from tests.support.hosts import results, start_ranks, two_hosts

NBYTES = 25 << 20
LAYOUTS = [(0, 0, 1, 1), (0, 1, 0, 1), (0, 0, 0, 0, 1, 1, 1, 1)]


def count_bytes(hosts: Any) -> list[int]:
    crossed = []
    for reduction in ("cpu", "hierarchical"):
        os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
        with anyreduce.init("gloo", "cpu", reduction) as group:
            ones = torch.ones(NBYTES // 4)
            before = hosts.bytes_crossed()
            group.barrier()
            group.all_reduce(ones)
            group.barrier()
            crossed.append(hosts.bytes_crossed() - before)
            require(ones.eq(group.world_size).all(), "the sum")
    return crossed


if __name__ == "__main__":
    from benchmarks import link  # The ranks look the function up by its module's name.

    rows = []
    with two_hosts() as hosts:
        for layout in LAYOUTS:
            with hosts.jobs(link.count_bytes, hosts) as jobs:
                start_ranks(jobs, layout)
                flat, hierarchical = results(jobs, layout)[0]
            mebibytes = (f"{each / 2**20:.1f} MiB" for each in (flat, hierarchical))
            rows.append([" ".join(map(str, layout)), *mebibytes, f"{hierarchical / flat:.2f}"])
    print_table(rows, ["Each rank's host", "Flat Gloo", "Hierarchical", "Ratio"])
