import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import machines
from tests.support.machines import SIMGPU, Host, require_simgpu, unavailable
from tests.support.processes import Job

LOOPBACK_ONLY = Path(__file__).with_name("loopback-only")


def test_simgpu_behaves_as_cuda_is_documented_to():
    require_simgpu("this is a test of simgpu")
    with Job(under=[sys.executable, SIMGPU, "--gpus=2"], env={"CUDA_VISIBLE_DEVICES": None}) as job:
        job.start("-m", "pytest", "-q", "-p", "no:cacheprovider", SIMGPU.parent)
        job.wait()
        assert job.processes[0].returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_loopback_only_leaves_nothing_but_loopback():
    if subprocess.run([LOOPBACK_ONLY, "true"]).returncode:
        unavailable("needs network namespaces")
    code = "import psutil; print(*(name for name, s in psutil.net_if_stats().items() if s.isup))"
    up = subprocess.check_output([LOOPBACK_ONLY, sys.executable, "-c", code], text=True)
    assert up.split() == ["lo"]


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux can CI run everything")
@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_gpu_test_that_cannot_run_skips_with_the_reason_and_fails_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(machines, "_obstacle_to_simgpu", lambda: "a compiler")
    with pytest.raises(outcome.Exception, match="nccl=hangs, and simgpu needs a compiler"):
        Host(2, nccl="hangs").launcher()
