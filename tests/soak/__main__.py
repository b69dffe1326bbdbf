"""The soak: long use, many groups in turn, and ranks that are killed or frozen."""

import argparse
import collections
import os
import sys
import tempfile

from tabulate import tabulate

import anyreduce
from tests.soak import endurance, faults

PARTS = [*(reduction for _, reduction in endurance.SHM), "gloo", "cycles", "faults"]


def run_long(options):
    rows, leaks = [], 0

    def report(work, function, *arguments):
        nonlocal leaks
        print(f"{work}...", file=sys.stderr, flush=True)
        arguments = (*arguments, options.device, options.seed)
        growths = anyreduce.launch(function, faults.RANKS, arguments)
        most = endurance.Resources(*map(max, *growths))
        leaks += most.is_a_leak
        rows.append([work, most.memory >> 10, *most[1:], "LEAK" if most.is_a_leak else "ok"])

    for backend, reduction in endurance.SETTINGS:
        # Gloo is not ours, and is ten times slower.
        part, share = (reduction, 1 / len(endurance.SHM)) if backend == "shm" else (backend, 0.05)
        if part in options.only:
            calls = round(share * options.collectives)
            work = f"{calls:,} collectives: {backend}, {reduction}"
            report(work, endurance.through_collectives, calls, backend, reduction)
    if "cycles" in options.only:
        report(f"{options.cycles} groups in turn", endurance.through_cycles, options.cycles)
    headers = ["Most growth on a rank", "KiB", "Descriptors", "Threads", "Processes", ""]
    print(tabulate(rows, headers), end="\n\n", flush=True)
    return leaks


def break_ranks(options):
    seconds, failures = collections.defaultdict(list), 0
    for seed in range(options.seed, options.seed + options.faults):
        fault = faults.Fault.drawn(seed)
        try:
            for phase, taken in faults.inject(fault, options.device):
                seconds["frozen" if fault.frozen else "killed", phase].append(taken)
        except AssertionError as error:
            failures += 1
            print(f"FAILED with --seed {seed}, {fault}: {error}", flush=True)
    rows = [[*case, len(times), max(times)] for case, times in sorted(seconds.items())]
    headers = ["A rank was", "Survivor was in", "Survivors", "Slowest to raise, s"]
    print(tabulate(rows, headers, floatfmt=".1f"))
    print(f"{options.faults - failures} of {options.faults} runs ended as they should.")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument("--collectives", type=int, default=100_000, help="over shm")
    parser.add_argument("--cycles", type=int, default=200, help="of opening and closing")
    parser.add_argument("--faults", type=int, default=100, help="runs that lose a rank")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(endurance.ENVIRONMENT, ANYREDUCE_CACHE_DIR=cache)
        sys.exit(bool(run_long(options) + ("faults" in options.only and break_ranks(options))))
