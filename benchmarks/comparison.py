"""Contestants take turns, so that a busy spell on the machine slows them all alike."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

import anyreduce
from anyreduce._cli.bench.report import duration
from anyreduce._cli.bench.results import Timing
from anyreduce._cli.bench.workloads import across_ranks

Times = dict[str, list[float]]


def interleave(contestants: Mapping[str, Callable[[], float]], rounds: int) -> Times:
    """Each returns its seconds, or raises if its result is wrong. Two rounds warm up."""
    times: Times = {name: [] for name in contestants}
    shuffler = random.Random(0)  # The same order on every rank.
    for _ in range(2 + rounds):
        for name in shuffler.sample(list(contestants), len(contestants)):
            times[name].append(contestants[name]())
    return {name: seconds[2:] for name, seconds in times.items()}


def checked(time: Callable[[], Timing], group: anyreduce.Group) -> Callable[[], float]:
    def seconds() -> float:
        timing = across_ranks(time(), group)
        require(not timing.wrong_values, f"{timing.wrong_values} values")
        return timing.seconds

    return seconds


def show(title: str, times: Times, against: str) -> None:
    """A ratio is taken within each round. Its range is the middle half of the rounds."""
    rows = []
    for name, seconds in times.items():
        ratios = [own / other for own, other in zip(seconds, times[against], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
        typical = duration(statistics.median(seconds))
        rows.append((name, typical, f"{middle:.2f}", f"{low:.2f} to {high:.2f}"))
    print_table(rows, [title, "Median", f"Over {against}", "Range"])


def print_table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> None:
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True), end="\n\n", flush=True)


def require(right: object, what: str) -> None:
    if not right:
        raise RuntimeError(f"Wrong result: {what}")
