"""Inside pytest: chooses and orders the checks, and tells the supervisor of each."""

import dataclasses
import json
import os
import platform
import sys

import pytest
import torch

from tests.evidence.order import position
from tests.evidence.supervisor import EVENTS_VARIABLE, START_VARIABLE

_reports, _not_imported = [], []


def pytest_configure():
    if not torch.cuda.device_count():
        pytest.exit(
            f"torch {torch.__version__} sees no GPU. To rehearse, put this before the command: "
            "python tests/rigs/simgpu/simgpu --gpus 2"
        )
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # For a rank, that takes gigabytes.


def pytest_ignore_collect(collection_path):
    """Other files may need packages that are not here, and take time to import."""
    is_a_module = collection_path.suffix == ".py"
    return (is_a_module and "mark.gpu" not in collection_path.read_text("utf-8")) or None


def pytest_collectreport(report):
    if report.failed:
        lacks_a_package = "ModuleNotFoundError" in report.longreprtext
        outcome = "skipped" if lacks_a_package else "failed"
        _not_imported.append(
            {"check": report.nodeid, "outcome": outcome, "detail": report.longreprtext}
        )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    yield  # The checks are numbered after every other plugin has chosen among them.
    items[:] = sorted(filter(_could_run_on_a_card, items), key=lambda item: position(item.nodeid))
    _tell("collected", machine=_describe_machine(), checks=[item.nodeid for item in items])
    for file in _not_imported:
        _tell("not imported", **file)
    del items[: int(os.environ[START_VARIABLE]) - 1]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logstart(nodeid):
    _reports.clear()
    _tell("started", check=nodeid, offset=_log_size())


def pytest_runtest_logreport(report):
    _reports.append(report)
    if report.failed:
        print(f"\n{report.longreprtext}")


def pytest_runtest_logfinish():
    skips = [report.longrepr[2] for report in _reports if report.skipped]
    has_failed = any(report.failed for report in _reports)
    outcome = "failed" if has_failed else "skipped" if skips else "passed"
    _tell("finished", outcome=outcome, detail="".join(skips), offset=_log_size())


def _could_run_on_a_card(item):
    """Not a case for CPUs, or for a fault that this machine lacks. It may need more cards."""
    host = item.callspec.params.get("host") if hasattr(item, "callspec") else None
    return not host or (host.gpus and dataclasses.replace(host, gpus=0, mask=None).is_this_one())


def _describe_machine():
    names = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    if "SIMGPU_LIBRARY" in os.environ:
        names = f"A REHEARSAL, on simulated GPUs: {names}"
    versions = (
        f"{name} {sys.modules[name].__version__}"
        for name in ("torch", "lightning", "ray")
        if name in sys.modules
    )
    return (
        f"{names}; {platform.system()}, Python {platform.python_version()}, {', '.join(versions)}"
    )


def _log_size():
    return os.fstat(sys.__stdout__.fileno()).st_size


def _tell(event, **facts):
    with open(os.environ[EVENTS_VARIABLE], "a", encoding="utf-8") as file:
        file.write(json.dumps({"event": event, **facts}) + "\n")
