"""What docs/architecture.md promises: a backend needs no other edit, and every patch has a row."""

import ast
import importlib
import json
import re
import sys

import pytest
import torch

import anyreduce
from anyreduce._table import Patch
from tests.core.backends import test_conformance
from tests.core.ddp import test_wrap
from tests.evidence.supervisor import SOURCE_ROOTS
from tests.support.hosts import results, start_ranks, two_hosts
from tests.support.machines import Host
from tests.support.processes import ROOT, Job, caught, run, run_ranks
from tests.test_docs import program
from tools import tables

PACKAGES = dict(zip(("plugins", "rllib_ext", "lightning_ext"), tables.TABLES.values(), strict=True))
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


def patches_in(tree):
    """The names that a module gives to patch() or replace(), but for attributes of its own."""
    own = {node.attr for node in ast.walk(tree) if stores(node, ast.Attribute)}
    own |= {node.id for node in ast.walk(tree) if stores(node, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("patch", "replace"):
            owner, name = node.args[:2]
            if not isinstance(name, ast.Constant):
                yield None
            elif not (ast.unparse(owner) == "self" and name.value in own):
                yield name.value


def stores(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)


@pytest.mark.parametrize(("root", "table"), PACKAGES.items(), ids=PACKAGES)
def test_every_patch_has_a_row_in_its_packages_table(root, table):
    rows = [row for section in table.values() for row in section if isinstance(row, Patch)]
    declared = {name for row in rows for name in row.names.split()}
    read_a_table = ("_patch.py", "_table.py", "checking.py")
    made = {
        name
        for path, tree in SOURCES.items()
        if path.is_relative_to(ROOT / root) and path.name not in read_a_table
        for name in patches_in(tree)
    }
    assert made
    assert made - declared == set(), "add a row, and give the name as a literal"


def test_the_page_lists_the_patches_of_the_tables():
    assert tables.PAGE.read_text("utf-8") == tables.page(), "run python -m tools.tables"


@pytest.mark.slow
def test_the_page_names_only_files_that_exist():
    text = tables.PAGE.read_text("utf-8").partition("## What we assume upstream")[0]
    files = [path.as_posix() for path in (*SOURCES, *ROOT.glob("t*s/**/*.py"), ROOT / "noxfile.py")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert len(named) > 50
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == [
        "tests/core/cli/reports/"  # It has no Python.
    ]


@pytest.mark.slow
def test_no_import_by_name_hides_a_circle_from_the_linter():
    """The linter cannot see these, so each new one needs a look."""
    by_name = {
        path.relative_to(ROOT).as_posix().split("/", 2)[2]
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module")
        if "anyreduce" in ast.unparse(node)
    }
    assert by_name == {
        "__init__.py",
        "_intercept/hooks.py",
        "_cli/verify/child.py",
        "_discovery.py",
    }


def test_the_adapters_use_every_name_of_their_interface():
    def imported(tree, module=None):
        nodes = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        return {each.name for n in nodes if module in (None, n.module) for each in n.names}

    used = set().union(*(imported(tree, "anyreduce._adapter") for tree in SOURCES.values()))
    assert imported(SOURCES[ROOT / "plugins/anyreduce/_adapter.py"]) == used
