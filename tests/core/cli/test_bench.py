"""bench: what it reports and what it concludes. No test depends on a time."""

import json

import msgspec
import pytest

import anyreduce
from anyreduce._cli.bench.recommendation import recommend
from anyreduce._cli.bench.report import dump, render
from anyreduce._cli.bench.results import Model, Results, Setting, SplitSteps, Timing, with_bandwidth
from anyreduce._cli.bench.workloads import AllReduceWorkload, StepWorkload, Training
from tests.released.stored import each_release, json_keys, missing_keys
from tests.support.machines import CPU, Host
from tests.support.processes import run_command, run_ranks

SHM = ["shm, cpu", "shm, first_gpu", "shm, sharded", "shm, hierarchical"]


@pytest.mark.parametrize(
    ("host", "working", "auto"),
    [
        pytest.param(
            Host(2, nccl="absent", gloo="working"),
            [*SHM, "gloo"],
            "shm, sharded",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            Host(2, nccl="working", gloo="no-transport"),
            ["nccl", *SHM],
            "nccl",
            marks=pytest.mark.exhaustive,
        ),
        (Host(1, distributed=False), SHM, "shm, first_gpu"),
    ],
    ids=str,
)
def test_every_setting_that_works_is_timed_and_checked(host, working, auto):
    code, output, progress = run_command("bench", "--json", host=host)
    report = json.loads(output)
    results = msgspec.convert(report, Results)
    timed = [setting for setting in results.settings if not setting.failure]
    assert [setting.name for setting in timed] == working
    assert [setting.name for setting in timed if setting.is_auto] == [auto]
    assert list(results.devices) == ["cuda:0", f"cuda:{host.gpus - 1}"]
    for setting in timed:
        assert [each.bytes >> 10 for each in setting.all_reduces] == [4, 64, 1024, 25 * 1024]
        assert (list(setting.steps), setting.wrong_values) == (["small", "large"], 0)
        assert (setting.step_without_overlap is not None) == host.distributed
        assert f"Timing {setting.name}" in progress
    if host.gpus > 1:
        assert (list(results.split.steps), results.split.wrong_values) == (["1", "4", "8"], 0)
    assert (report["verdict"]["split"] is None) == (host.gpus == 1)
    assert report["verdict"] == msgspec.to_builtins(recommend(results))
    assert render(results, recommend(results)).isascii()
    assert (code, report["format"]) == (0, 1)
    null = {f".settings[].step_without_overlap.{name}" for name in ("seconds", "wrong_values")}
    assert missing_keys("bench.json", report) == (set() if host.distributed else null)


@each_release
def test_no_key_of_the_json_is_gone(release):
    saved = json.loads((release / "bench.json").read_text())
    results = msgspec.convert(saved, Results)
    assert json_keys(saved) - json_keys(json.loads(dump(results, recommend(results)))) == set()


def time_faulty_work():
    with anyreduce.init(device="cpu") as group:
        calls = []

        def corrupt_the_third_call(tensor):
            calls.append(group.all_reduce(tensor))
            if len(calls) == 3 and group.rank == 1:
                tensor[5], tensor[6] = 0, float("nan")

        sums, training = AllReduceWorkload(4096, group), Training((4, 8, 2), 16, group.device)
        reducers = (group.all_reduce, corrupt_the_third_call, lambda tensor: None)
        wraps = (group.wrap, lambda model: model)
        return (
            [sums.time(reduce).wrong_values for reduce in reducers],
            [StepWorkload(training, group, wrap).time().wrong_values > 0 for wrap in wraps],
        )


def test_wrong_values_are_counted():
    assert run_ranks(time_faulty_work, 2, host=CPU) == [([0, 2, 1024], [False, True])] * 2


def setting(backend, reduction, all_reduce, step, wrong=0, **fields):
    sums = [with_bandwidth(4_000_000, Timing(all_reduce, wrong), ranks=2)]
    steps = {"small": Timing(0.002), "large": Timing(step)}
    fields |= {"step_without_overlap": Timing(step + all_reduce)}
    return Setting(backend, reduction, all_reduces=sums, steps=steps, **fields)


def text(*settings, devices=("cuda:0", "cuda:1"), split=None):
    models = [Model("small", 1000, 256, 0.001), Model("large", 10**7, 256, 0.1, 0.05)]
    results = Results(devices, [None] * len(devices), models, settings, split)
    return " ".join(render(results, recommend(results)).split())


def test_the_recommendation_says_which_model_gains_and_from_when():
    said = text(setting("shm", "sharded", 0.001, 0.0625, is_auto=True))
    assert "shm, sharded 1.00 ms 4.000 0" in said
    assert "A second GPU does not help the small model: 0.50 times the speed." in said
    assert "A second GPU helps the large model: 1.60 times the speed." in said
    assert "well over 2.00 ms for each million parameters" in said
    assert 'Fastest: backend="shm", reduction="sharded". The default is as fast' in said


def test_the_step_decides_and_the_all_reduce_breaks_a_tie():
    auto = setting("shm", "sharded", 0.002, 0.060, is_auto=True)
    assert 'Fastest: backend="nccl". Set that.' in text(
        auto, setting("nccl", "native", 0.003, 0.05)
    )
    assert text(auto, setting("shm", "cpu", 0.001, 0.062)).endswith(
        'reduction="cpu". Set that. Under `anyreduce run`, set ANYREDUCE_BACKEND=shm and '
        "ANYREDUCE_REDUCTION=cpu."
    )


def test_overlap_is_shown_beside_the_limit_and_nccl_beside_shm():
    shm = [setting("shm", "sharded", 0.002, 0.060), setting("shm", "cpu", 0.01, 0.07)]
    said = text(setting("nccl", "native", 0.003, 0.055), *shm)
    assert "shm, sharded 60.0 ms 62.0 ms 1.20" in said
    assert "limit: 50.0 ms, the same step with no communication" in said
    assert "takes 55.0 ms over NCCL, 60.0 ms over shm." in said
    assert "NCCL" not in text(*shm)


def test_a_setting_that_is_wrong_or_fails_never_wins():
    wrong = setting("nccl", "native", 0.001, 0.01, wrong=3)
    failed = Setting("gloo", "cpu", failure="it broke")
    said = text(wrong, setting("shm", "cpu", 0.01, 0.1), failed)
    assert "Not gloo: it broke WRONG VALUES: nccl gave 3." in said
    assert 'Fastest: backend="shm"' in said
    assert "Nothing worked" in text(wrong, failed)


@pytest.mark.parametrize(
    ("step", "verdict"),
    [
        (
            Timing(0.05),
            "split(model, chunks=8) has 2.00 times the speed of the fastest GPU. That b",
        ),
        (Timing(0.08), "1.25 times the speed of the fastest GPU. Use it if a model is too large"),
        (Timing(0.1), "split() adds the GPUs' memory here, but no speed."),
        (Timing(0.05, 2), "WRONG VALUES: split() gave 2."),
    ],
)
def test_the_verdict_weighs_a_split_against_ddp(step, verdict):
    split = SplitSteps(0.1, {"1": Timing(0.11), "8": step})
    said = text(setting("shm", "cpu", 0.01, 0.07), split=split)
    assert verdict in said
    assert ("split(model" in said) == ("times" in verdict)


def test_ranks_that_share_a_gpu_are_not_called_a_second_gpu():
    said = text(setting("shm", "cpu", 0.01, 0.1), devices=("cuda:0", "cuda:0"))
    assert "Using 2 ranks on 1 GPU does not help the large model" in said
    assert "second GPU" not in said


def test_one_rank_is_refused():
    code, output, complaint = run_command("bench", "-n", "1")
    assert (code, output) == (2, "")
    assert "Use 2 or more" in complaint
