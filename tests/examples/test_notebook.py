"""The example notebook, cell by cell in a real kernel, in an environment of its own."""

import json
import zipfile

import pytest

from tests.support.machines import Host
from tests.support.notebook import Kernel
from tests.support.processes import ROOT, Job
from tests.support.pythons import OFFLINE_PIP, copy_the_source, site_packages, virtual_environment


@pytest.mark.exhaustive
@pytest.mark.xdist_group("ray")
def test_it_installs_checks_trains_and_leaves_one_report(tmp_path):
    cells = json.loads((ROOT / "examples" / "two_gpus.ipynb").read_text("utf-8"))["cells"]
    python = virtual_environment(tmp_path)
    with Job(host=Host(2, nccl="working"), env=OFFLINE_PIP) as job:
        copy_the_source(job.folder)
        with Kernel(job, python) as kernel:
            code = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
            shown = "".join(map(kernel.succeed, code))
        with zipfile.ZipFile(job.folder / "anyreduce-report.zip") as archive:
            doctor, test, bench, lightning = map(json.loads, map(archive.read, archive.namelist()))

    assert len(list(site_packages(tmp_path).glob("anyreduce-*.dist-info"))) == 1
    assert (doctor["diagnosis"]["auto"], len(doctor["findings"]["cards"])) == ("nccl", 2)
    assert {check["name"]: check["state"] for check in test["checks"]} == dict.fromkeys(
        ["pytorch", "comm-hook", "fsdp", "split", "lightning", "rllib"], "pass"
    )
    assert bench["verdict"]["split"]
    assert [each["weight_error"] < 1e-5 for each in lightning.values()] == [True] * 2
    for words in (
        "auto picks nccl",
        "PASS fsdp",
        "times the speed",
        "doctor, test, bench, lightning",
    ):
        assert words in shown
