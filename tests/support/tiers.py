"""A pytest plugin: puts each test in a tier, by its marker, its feature or its duration."""

import argparse
import collections
import re
from pathlib import Path

import pytest

from tests.features import FEATURES

DURATIONS = Path(__file__).parents[1] / "durations.txt"
# Each tier's marker, and the seconds from which a test with no such marker is too long for it.
TIERS = {"quick": 3, "slow": 5, "exhaustive": float("inf")}
# Their tests need other packages, so a nox session of that name runs them all.
LANES = ("hugging_face", "projects", "fine_tuning", "llama_factory")
UNRECORDED = 0.2  # Seconds. Tests under one second are left out of the file.

COLLECTED = pytest.StashKey[list]()
_measured = collections.Counter()
_passed = set()


def read_durations():
    lines = (line.split(maxsplit=1) for line in DURATIONS.read_text("utf-8").splitlines())
    return {name: float(seconds) for seconds, name in lines}


def name_of(test):
    return re.sub(r"@\w+$", "", test.nodeid)  # xdist adds the group.


def stands_for(item, feature):
    start, _, later = FEATURES[feature].partition("*")
    return item.nodeid.startswith(f"tests/{start}") and later in item.nodeid


def tier_of(item, seconds):
    for marker in (*LANES, *TIERS):
        if item.get_closest_marker(marker):
            return marker
    if any(stands_for(item, feature) for feature in FEATURES):
        return "quick"
    return next(tier for tier, limit in TIERS.items() if seconds < limit)


def slice_of(tests, seconds, number, count):
    """Neighbours stay together, since they may share a cluster or a result."""
    total, before, chosen = sum(seconds), 0.0, []
    for test, own in zip(tests, seconds, strict=True):
        if int((before + own / 2) / total * count) == number - 1:
            chosen.append(test)
        before += own
    return chosen


def _parse_slice(text):
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no slice. Give one such as 2/5.")
    return int(found[1]), int(found[2])


def pytest_addoption(parser):
    parser.addoption("--slice", type=_parse_slice, help="K/N: the Kth of N equally long parts")
    parser.addoption("--record-durations", action="store_true", help=f"update {DURATIONS.name}")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    durations = read_durations()

    def seconds(item):
        return durations.get(name_of(item), UNRECORDED)

    config.stash[COLLECTED] = [
        (item, tier_of(item, seconds(item)), seconds(item)) for item in items
    ]
    for item, tier, _ in config.stash[COLLECTED]:
        item.add_marker(tier)
    yield
    if part := config.getoption("slice"):
        items[:] = slice_of(items, list(map(seconds, items)), *part)


def pytest_runtest_logreport(report):
    _measured[name_of(report)] += report.duration
    if report.when == "call" and report.passed:
        _passed.add(name_of(report))


def pytest_sessionfinish(session):
    if session.config.getoption("record_durations") and not hasattr(session.config, "workerinput"):
        durations = read_durations() | {name: _measured[name] for name in _passed}
        kept = (name for name in sorted(durations) if durations[name] >= 1)
        lines = (f"{durations[name]:3.0f} {name}\n" for name in kept)
        DURATIONS.write_text("".join(lines), "utf-8", newline="\n")
