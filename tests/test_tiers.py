"""Every test is in a tier that runs, and by the recorded durations each tier fits its time."""

import collections
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features import FEATURES
from tests.support.machines import ONE_GPU
from tests.support.processes import ROOT
from tests.support.tiers import (
    COLLECTED,
    DURATIONS,
    LANES,
    name_of,
    read_durations,
    slice_of,
    stands_for,
)
from tools.rotation import EXHAUSTIVE_SLICES, SLICES

# The tests' own seconds. Two processes share them.
BUDGETS = {"quick": 760, "slow": 650, "exhaustive": 420 * EXHAUSTIVE_SLICES}


def test_each_tier_fits_its_time(request):
    """If one does not, make a test cheaper, mark it for the next tier, or add a slice."""
    seconds = collections.Counter()
    for _, tier, own in request.config.stash[COLLECTED]:
        seconds[tier] += own
    assert {tier: seconds[tier] for tier in BUDGETS if seconds[tier] > BUDGETS[tier]} == {}


@pytest.fixture
def every_test(request):
    if request.config.args_source is not pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("only some of the tests were collected")
    return {item: tier for item, tier, _ in request.config.stash[COLLECTED]}


@pytest.mark.skipif(ONE_GPU.distributed, reason="with a real GPU, some cases have other names")
def test_the_quick_tier_has_a_test_of_each_feature(every_test):
    quick = [item for item, tier in every_test.items() if tier == "quick"]
    assert [name for name in FEATURES if not any(stands_for(item, name) for item in quick)] == []


def test_each_recorded_duration_is_of_a_test(every_test):
    # By function, since some cases differ between machines.
    functions = {name_of(item).partition("[")[0] for item in every_test}
    gone = [name for name in read_durations() if name.partition("[")[0] not in functions]
    assert gone == [], f"Rename or remove these in {DURATIONS.name}"


def test_every_session_runs_in_ci_or_in_the_rotation():
    noxfile, ci = ((ROOT / name).read_text("utf-8") for name in ("noxfile.py", ".ci/run"))
    sessions = set(re.findall(r"@nox\.session.*\ndef (\w+)", noxfile))
    in_turn = {command.split()[0] for command in SLICES.values()}
    assert {"tests", *re.findall(r"nox.* -s (\w+)", ci)} | in_turn == sessions >= set(LANES)


@given(st.lists(st.floats(0.1, 100), min_size=1, max_size=30), st.integers(1, 9))
def test_the_slices_hold_each_test_once_and_are_even(seconds, count):
    tests = list(range(len(seconds)))
    parts = [slice_of(tests, seconds, number + 1, count) for number in range(count)]
    assert [test for part in parts for test in part] == tests
    longest = max(sum(seconds[test] for test in part) for part in parts)
    assert longest <= sum(seconds) / count + max(seconds)
