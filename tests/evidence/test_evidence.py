"""The command that gathers evidence on a real GPU, rehearsed on simulated ones."""

import json
import re
from pathlib import Path

import pytest

from anyreduce._process.child import is_alive
from tests.evidence import order
from tests.support.machines import CPU, Host, require_simgpu
from tests.support.processes import Job, wait_until

FAULTY = Path(__file__).with_name("faulty.py")
# A fault that no check meets makes the GPUs simulated ones, also where there are real ones.
SIMULATED = Host(2, can_pin=False)


@pytest.fixture
def job():
    require_simgpu("this is a rehearsal")
    with Job(host=SIMULATED) as job:
        yield job


def start(job, *arguments):
    variables = {"RANK_PID": job.folder / "pid"}
    return job.start("-m", "tests.evidence", "out", *arguments, env=variables)


def results(job):
    lines = (job.folder / "out" / "results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def outcomes(job):
    return [
        (row["number"], row["check"].partition("::")[2], row["outcome"]) for row in results(job)
    ]


def test_nothing_is_lost_to_a_failure_a_crash_or_a_hang(job):
    process = start(job, "--", FAULTY)
    wait_until((job.folder / "pid").exists, timeout=120)
    so_far = outcomes(job)
    next(each for each in job.survivors() if "tests.evidence.plugin" in each.cmdline()).kill()
    assert process.wait(120) == 1
    assert so_far == outcomes(job)[:4]
    assert outcomes(job) == [
        (1, "test_bench_finds", "passed"),
        (2, "test_raises", "failed"),
        (3, "test_needs[gpus=9]", "skipped"),
        (4, "test_crashes", "crashed"),
        (5, "test_hangs", "crashed"),
        (6, "test_a_refusal_to_pin_leaves", "passed"),
    ]
    _, raised, skipped, crashed, hung, _ = (row["detail"] for row in results(job))
    summary = (job.folder / "out" / "summary.md").read_text()
    for detail, parts in {
        raised: ["in test_raises", "return 1 / number", "ZeroDivisionError"],
        skipped: ["this machine is not gpus=9"],
        crashed: ["last words", "Segmentation fault", "in test_crashes"],
        hung: ["a rank's last words", "in wait_for_ever"],
    }.items():
        assert [part for part in parts if part not in detail] == []
        assert detail in summary
    assert "test_raises" not in crashed
    assert summary.startswith("A REHEARSAL, on simulated GPUs")
    assert (job.folder / "out" / "report.json").read_text() == "{}"
    assert not is_alive(int((job.folder / "pid").read_text()))
    job.assert_none_is_left()


@pytest.mark.exhaustive
def test_a_part_ends_in_time_and_the_next_takes_up_the_check_that_was_cut_off(job):
    chosen = ("--", FAULTY, "-k", "finds or hangs or pin")
    assert start(job, "--seconds=20", *chosen).wait(120) == 3
    assert "--start 2" in job.output()
    assert start(job, "--limit=20", *chosen).wait(120) == 1
    assert start(job, "--start=3", *chosen).wait(120) == 1
    assert [(number, outcome) for number, _, outcome in outcomes(job)] == [
        (1, "passed"),
        (2, "cut off"),
        (2, "timed out"),
        (3, "passed"),
        (3, "passed"),
    ]
    for row in results(job)[1:3]:
        assert "in wait_for_ever" in row["detail"]
        assert "in test_hangs" in row["detail"]
    assert "2 passed, 1 timed out." in job.output()


def test_a_slice_numbers_only_its_own_checks(job):
    assert start(job, "--", FAULTY, "-k", "finds or pin", "--slice=2/2").wait(120) == 0
    assert outcomes(job) == [(1, "test_bench_finds", "passed")]


def test_the_real_checks_are_found_and_ordered(job):
    assert start(job, "--", "--collect-only").wait(120) == 0
    checks = re.findall(r"\| not run \|.*`(.*)`", (job.folder / "out" / "summary.md").read_text())
    for entry in (*order.FIRST, *order.PASSED):
        assert any(order.matches(entry, check) for check in checks), entry
    assert order.matches(order.FIRST[0], checks[0])
    assert order.matches(order.PASSED[-1], checks[-1])


def test_without_a_gpu_it_refuses():
    with Job(host=CPU) as job:
        assert start(job).wait(120) == 2
        assert "sees no GPU. To rehearse" in job.output()
