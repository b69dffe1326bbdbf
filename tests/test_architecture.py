"""What docs/architecture.md promises: a backend needs no other edit, and every patch is listed."""

import ast
import importlib
import json
import re
import sys

import pytest
import torch

import anyreduce
from anyreduce._intercept import checking
from tests.core import test_conformance, test_wrap
from tests.evidence.supervisor import SOURCE_ROOTS
from tests.support.hosts import results, start_ranks, two_hosts
from tests.support.machines import Host
from tests.support.processes import ROOT, Job, caught, run, run_ranks
from tests.test_docs import PAGES, program

SOURCES = {
    path: ast.parse(path.read_text("utf-8"))
    for root in SOURCE_ROOTS
    for path in (ROOT / root).rglob("*.py")
}


@pytest.fixture
def relay(tmp_path):
    """The example, as a module in a folder of its own."""
    (path := tmp_path / "relay.py").write_text(program("architecture"), "utf-8")
    return path


def with_relay(path, function, *args, **kwargs):
    sys.path.insert(0, str(path.parent))
    importlib.import_module(path.stem)
    return function(*args, **kwargs)


def add_ranks():
    with anyreduce.init() as group:
        return group.plan, group.all_reduce(torch.tensor(group.rank + 1)).item()


def test_auto_probes_and_chooses_a_new_backend_where_no_other_works(relay, empty_cache):
    host = Host(distributed=False)
    with two_hosts() as hosts, hosts.jobs(with_relay, relay, add_ranks, host=host) as jobs:
        start_ranks(jobs, (0, 1))
        for plan, total in results(jobs, (0, 1)):
            assert (plan.backend, total) == ("relay", 3)
            assert list(plan.passed_over) == ["nccl", "shm", "gloo"]
    (probe,) = (empty_cache / "probes").iterdir()
    assert json.loads(probe.read_text())["failure"] is None


def test_the_probe_refuses_a_new_backend_that_gives_wrong_values(relay, empty_cache):
    relay.write_text(relay.read_text().replace("op, out=tensor", '"max", out=tensor'))
    for error in run_ranks(with_relay, 2, relay, caught, anyreduce.init, "relay", "cpu"):
        assert isinstance(error, anyreduce.BackendError)
        assert re.search("the probe on rank .* wrong values", str(error))


def conform_and_train(*setup):
    checked = test_conformance.run_checks(*setup)
    with anyreduce.init("relay", "cpu") as group:
        test_wrap.compare(group)
        return checked, str(caught(torch.distributed.new_group))


def test_a_new_backend_passes_the_conformance_suite_and_carries_ddp(relay, empty_cache):
    (setup,) = run(with_relay, relay, test_conformance.setups_of_other_backends)
    backend, world_size, host, device, reductions = setup
    arguments = relay, conform_and_train, backend, device, reductions
    checked, refusals = zip(*run_ranks(with_relay, world_size, *arguments, host=host), strict=True)
    test_conformance.assert_agree(checked, "relay", reductions)
    assert all("Relay has no new_group" in refusal for refusal in refusals)


def report_of(relay, *arguments):
    with Job() as job, open(job.folder / "report", "w+") as report:
        (script := relay.with_name("main.py")).write_text(
            "import relay\nfrom anyreduce._cli import main\nmain()"
        )
        command = job.start(script, *arguments, "--json", stdout=report)
        job.wait()
        assert command.returncode == 0
        report.seek(0)
        return json.load(report)


# The other backends and the large model have tests of their own, and would take most of the time.
LESS_TO_TIME = """
from anyreduce._cli.bench import measuring
del BACKENDS["shm"], BACKENDS["gloo"]
measuring._LARGE = (512,) * 3
"""


@pytest.mark.exhaustive
def test_bench_times_a_new_backend_and_doctor_tries_it(relay, empty_cache):
    relay.write_text(relay.read_text() + LESS_TO_TIME)
    timed = report_of(relay, "bench", "--device", "cpu")["settings"][-1]
    assert (timed["backend"], timed["failure"], timed["is_auto"]) == ("relay", None, True)
    measured = [*timed["all_reduces"], *timed["steps"].values()]
    assert [each["wrong_values"] for each in measured] == [0] * 6
    status = report_of(relay, "doctor")["diagnosis"]["backends"][-1]
    assert (status["backend"], status["state"]) == ("relay", "works")


def patched_names():
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.name != "_patch.py" else ():
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("patch", "replace"):
                if isinstance(name := node.args[1], ast.Constant):
                    yield name.value
                else:
                    assert str(path) == checking.__file__, "give the name as a literal"
                    yield from (name for names in checking.FIRST_CALLS.values() for name in names)


def test_the_page_lists_exactly_what_is_replaced():
    section = PAGES["architecture"].read_text("utf-8").partition("## What we replace")[2]
    first_cells = "".join(re.findall(r"^\|(.*?)\|", section, re.M))
    listed = {name.rpartition(".")[2] for name in re.findall(r"`(.*?)`", first_cells)}
    assert listed - {"distributed", "build()"} == set(patched_names())


def test_the_adapters_use_every_name_of_their_interface():
    def imported(tree, module=None):
        nodes = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        return {each.name for n in nodes if module in (None, n.module) for each in n.names}

    used = set().union(*(imported(tree, "anyreduce._adapter") for tree in SOURCES.values()))
    assert imported(SOURCES[ROOT / "plugins/anyreduce/_adapter.py"]) == used
