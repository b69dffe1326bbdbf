"""The commands, the examples and the benchmarks, on every card. Their reports are kept."""

import json
import os

import pytest
import torch

from tests.evidence.record import keep
from tests.examples.test_examples import EXAMPLES, run_example
from tests.gpu.cards import each_placement
from tests.support.machines import Host
from tests.support.processes import Job, run_command

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]

GPUS = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
EVERY_CARD = Host(len(GPUS))
RANKS = GPUS if GPUS[1:] else GPUS * 2


def report_of(command):
    done = run_command(command, "--json", host=EVERY_CARD)
    keep(f"{command}.json", done.stdout)
    assert done.code == 0
    return json.loads(done.stdout)


def test_anyreduce_test_passes():
    trained = [check for check in report_of("test")["checks"] if check["state"] != "skip"]
    assert {check["state"] for check in trained} == {"pass"}
    assert RANKS in (check["devices"] for check in trained)


def test_doctor_finds_every_gpu_usable_and_shm_working():
    report = report_of("doctor")
    diagnosis, cards = report["diagnosis"], report["findings"]["cards"]
    assert [card["device"] for card in cards] == GPUS
    for name in "copy_bytes_per_second", "copy_engines", "pcie_lanes":
        assert all(card[name] for card in cards), name
    assert sorted(gpu["device"] for gpu in diagnosis["gpus"] if gpu["state"] == "usable") == GPUS
    assert {each["backend"]: each["state"] for each in diagnosis["backends"]}["shm"] == "works"


def test_bench_finds_no_wrong_value():
    report = report_of("bench")
    assert report["devices"] == RANKS
    assert [each["failure"] for each in report["settings"] if each["backend"] == "shm"] == [
        None
    ] * 4


def benchmark(name, *arguments, cards_each=1):
    """Each checks every result that it times."""
    with Job(host=EVERY_CARD, cards_each=cards_each) as job:
        process = job.start("-m", f"benchmarks.{name}", *arguments)
        job.wait()
        keep("benchmarks.txt", f"## {name}\n{job.output()}\n")
        assert process.returncode == 0
        return job.output()


def test_the_all_reduce_benchmark():
    assert benchmark("gpu_path").count("25 MiB") == 4


def test_the_overlap_benchmark():
    assert "no overlap" in benchmark("overlap", "--rounds", "5")


def test_the_sharding_benchmark():
    assert "FSDP2's step" in benchmark("sharding", "--rounds", "3")


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
def test_the_split_benchmark():
    sizes = [] if "SIMGPU_LIBRARY" in os.environ else ["--width=1024", "--rows=8192"]
    assert benchmark("split", *sizes, cards_each=2).count("split(chunks=8)") == 2


def test_the_lightning_benchmark():
    pytest.importorskip("lightning")
    assert benchmark("against_lightning", "cuda").count("epoch, cuda") == min(len(GPUS), 2)


@each_placement
@pytest.mark.parametrize("example", list(EXAMPLES))
def test_an_example_learns_on_two_ranks(example, host, device):
    code, output, returns = run_example(example, f"--ranks 2 --device {device}", host)
    assert "rank 1: cuda" in output
    assert returns[-1] >= 200
    assert code == 0
