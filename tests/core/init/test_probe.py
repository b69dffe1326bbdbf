import json
import os
import time

import psutil
import pytest
import torch

import anyreduce
from anyreduce._facts import RankFacts
from anyreduce._init.probe import cache
from anyreduce._init.probe.runner import probe_timeout
from tests.support.machines import TWO_GPU_HOSTS, Host
from tests.support.processes import Job, run_ranks, wait_until

pytestmark = pytest.mark.usefixtures("empty_cache")


def start(**options):
    """The plan, or the error, and whether a probe ran."""
    before = sum(psutil.Process().cpu_times()[2:4])
    try:
        with anyreduce.init(**options) as group:
            assert group.all_reduce(torch.ones(4, device=group.device)).tolist() == [2] * 4
            outcome = group.plan
    except anyreduce.BackendError as error:
        outcome = error
    return outcome, sum(psutil.Process().cpu_times()[2:4]) > before


@pytest.mark.parametrize(("host", "backend", "against_nccl"), TWO_GPU_HOSTS, ids=str)
def test_what_auto_picks_for_two_gpus(host, backend, against_nccl):
    impatient = {"ANYREDUCE_PROBE_TIMEOUT": "3"} if host.nccl == "hangs" else {}
    for plan, _ in run_ranks(start, 2, host=host, env=impatient):
        assert plan.backend == backend
        assert against_nccl in plan.passed_over["nccl"] if against_nccl else not plan.passed_over


def start_again_and_again():
    rank = int(os.environ["RANK"])
    os.environ["ANYREDUCE_CACHE_DIR"] += str(rank)
    starts = {"first": start(), "again": start(), "named": start(backend="nccl")}
    if rank == 1:
        for entry in cache.folder().iterdir():
            entry.write_text("{damaged")
    starts["one cache damaged"] = start()
    if rank == 0:
        os.environ["NCCL_P2P_DISABLE"] = "1"
    starts["one setting changed"] = start()
    return starts


def test_the_probe_is_skipped_only_if_every_rank_remembers_the_same():
    first, second = run_ranks(start_again_and_again, 2, host=Host(2, nccl="broken"))
    for starts in (first, second):
        probed = [name for name, (_, did_probe) in starts.items() if did_probe]
        assert probed == ["first", "one cache damaged", "one setting changed"]
    assert first["again"][0] == second["again"][0]
    assert "remembered for an hour" in first["again"][0].passed_over["nccl"]
    assert 'backend="nccl" was asked for, but the probe' in str(first["named"][0])
    assert "unhandled system error" in str(second["named"][0])


def start_with_a_fault_on_rank_1(variable, value, **options):
    torch.cuda.init()
    if os.environ["RANK"] == "1":
        os.environ[variable] = value  # This process has read it already; its probe has not.
    return start(**options)[0]


def test_ranks_agree_when_the_probe_fails_on_one_alone():
    plans = run_ranks(
        start_with_a_fault_on_rank_1,
        2,
        "NCCL_SIMGPU",
        "corrupts",
        host=Host(2, gloo="crashes-on-gpu"),
    )
    assert plans[0] == plans[1]
    assert plans[0].backend == "shm"
    assert "on rank 1 returned 1,048,576 wrong values" in plans[0].passed_over["nccl"]


def test_a_probe_that_cannot_reach_its_gpu_is_not_held_against_nccl(empty_cache):
    host = Host(2, gloo="crashes-on-gpu")
    plans = run_ranks(start_with_a_fault_on_rank_1, 2, "SIMGPU_COUNT", "1", host=host)
    assert plans[0] == plans[1]
    assert "could not be tried" in plans[0].passed_over["nccl"]
    assert not empty_cache.exists()


def test_a_gloo_without_a_transport_is_refused_on_every_rank():
    results = run_ranks(start, 2, backend="gloo", device="cpu", host=Host(gloo="no-transport"))
    for error, _ in results:
        assert isinstance(error, anyreduce.BackendError)
        assert "unsupported gloo device" in str(error)


def busy_probes(job):
    probes = [child for rank in job.processes for child in psutil.Process(rank.pid).children()]
    # Each has connected to the store and to the other, and so has only the hang ahead of it.
    connected = [sum(bool(c.raddr) for c in probe.net_connections()) >= 2 for probe in probes]
    return connected == [True, True] and probes


def test_a_probe_that_crashes_costs_only_itself():
    with Job(start, host=Host(2, nccl="hangs")) as job:
        job.start_ranks(2)
        probes = wait_until(lambda: busy_probes(job))
        probes[0].suspend()  # Or it could be the first to report, of a lost connection.
        probes[1].kill()
        for plan, _ in job.results(2):
            assert plan.backend == "shm"
            assert "on rank 1 crashed with SIGKILL" in plan.passed_over["nccl"]


def test_a_hung_probe_does_not_outlive_ranks_that_are_killed():
    with Job(start, host=Host(2, nccl="hangs")) as job:
        ranks = job.start_ranks(2)
        wait_until(lambda: busy_probes(job))
        for rank in ranks:
            rank.kill()
        assert wait_until(lambda: not job.survivors(), timeout=10)


@pytest.mark.parametrize(
    ("entry", "hours_ago", "expected"),
    [
        (None, 1000, cache.ProbeResult(None)),
        ("it hung", 0.9, cache.ProbeResult("it hung")),
        ("it hung", 1.1, None),
        ("it hung", -5, None),
        (["not text"], 0, None),
    ],
)
def test_a_pass_lasts_and_a_failure_expires(entry, hours_ago, expected):
    cache.remember("key", cache.ProbeResult(None))
    stored = {"failure": entry, "time": time.time() - 3600 * hours_ago}
    (cache.folder() / "key.json").write_text(json.dumps(stored))
    assert cache.recall("key") == expected


def test_each_cure_or_break_of_nccl_changes_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    keys = [cache.fingerprint()]
    for name in ("CUDA_VISIBLE_DEVICES", "HSA_ENABLE_SDMA", "TORCH_DIST_USE_NCCL2", "RCCL_X"):
        monkeypatch.setenv(name, "77")
        keys.append(cache.fingerprint())
    (tmp_path / ".nccl.conf").write_text("NCCL_P2P_DISABLE=1")
    keys.append(cache.fingerprint())
    wheel = f"nvidia_nccl_cu{(torch.version.cuda or '')[:2]}"
    (metadata := tmp_path / "site" / f"{wheel}-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {wheel}\nVersion: 0\n")
    monkeypatch.syspath_prepend(metadata.parent)
    keys.append(cache.fingerprint())
    assert len(set(keys)) == len(keys)
    assert cache.fingerprint() == keys[-1]


def test_the_probe_has_longer_on_a_host_with_many_gpus(monkeypatch):
    def ranks(*hosts):
        return [RankFacts("", "cuda", host_id=host) for host in hosts]

    assert [probe_timeout(ranks(*hosts)) for hosts in ("", "ab", "aabb", "a" * 8)] == [
        20,
        20,
        20,
        80,
    ]
    monkeypatch.setenv("ANYREDUCE_PROBE_TIMEOUT", "5")
    assert probe_timeout(ranks(*"a" * 8)) == 5


def test_a_cache_that_cannot_be_written_is_a_miss(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    cache.remember("key", cache.ProbeResult(None))
    assert cache.recall("key") is None


def store_and_count_misses():
    misses = 0
    with anyreduce.init(backend="shm") as group:
        for _ in range(500):
            group.barrier()
            cache.remember("key", cache.ProbeResult("it hung" + "!" * group.rank))
            misses += cache.recall("key") is None
    return misses


@pytest.mark.skipif(psutil.WINDOWS, reason="Windows denies a read while the file is replaced")
def test_ranks_that_store_a_result_at_the_same_moment_leave_one_whole_entry():
    assert run_ranks(store_and_count_misses, 2) == [0, 0]
    assert [entry.name for entry in cache.folder().glob("key*")] == ["key.json"]
