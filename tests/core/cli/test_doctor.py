"""doctor, on machines in each state of health."""

import getpass
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.machines import CPU, SIMGPU, Host, require_simgpu, unavailable
from tests.support.processes import ROOT, TIMEOUT, Job

# Where the words matter and not the trials, an import that fails is quick.
NO_TORCH = "raise ImportError('DLL load failed while importing _C')"
GPU_0_CRASHES = """
import os, sys
if "anyreduce._cli.doctor.torch_child" in sys.orig_argv:
    import torch
    ones = torch.ones
    torch.ones = lambda *a, **k: os._exit(9) if str(k.get("device")) == "cuda:0" else ones(*a, **k)
"""
SHORT_PROBE_TIMEOUT = {"ANYREDUCE_PROBE_TIMEOUT": 0.5}

pytestmark = pytest.mark.usefixtures("empty_cache")


class Report:
    """The JSON of a real examination, and the text of its replay."""

    def __init__(self, host=CPU, env=None, torch=None, under=()):
        prefix, variables = host.launcher()
        with Job() as job:
            folders = [os.environ.get("PYTHONPATH"), str(ROOT)]
            if torch:
                (job.folder / "torch.py").write_text(torch)
                folders.insert(0, str(job.folder))
            variables |= {"PYTHONPATH": os.pathsep.join(filter(None, folders)), **(env or {})}
            variables = {**os.environ, **variables}
            done = subprocess.run(
                [*under, *prefix, sys.executable, "-m", "anyreduce", "doctor", "--json"],
                env={name: str(value) for name, value in variables.items() if value is not None},
                capture_output=True,
                timeout=TIMEOUT,
            )
        assert b"Traceback" not in done.stderr
        self.code, self.json = done.returncode, done.stdout.decode("ascii")
        report = json.loads(self.json)
        self.findings, self.diagnosis = report["findings"], report["diagnosis"]
        self.gpus = [(g["physical_gpu"], g["device"], g["state"]) for g in self.diagnosis["gpus"]]
        self.backends = {status["backend"]: status for status in self.diagnosis["backends"]}

        replay = [sys.executable, "-m", "anyreduce", "doctor", "--replay", "-"]
        replayed = subprocess.run(replay, input=done.stdout, capture_output=True, timeout=TIMEOUT)
        print(text := replayed.stdout.decode("cp437"))
        self.text = " ".join(text.split())
        assert replayed.returncode == self.code


@pytest.mark.wine
def test_with_no_gpu_it_tries_the_backends_on_the_cpu_and_succeeds():
    report = Report()
    gloo_works = Host(gloo="working").is_this_one()
    assert report.backends["shm"]["state"] == "works"
    assert report.backends["gloo"]["state"] == ("works" if gloo_works else "fails")
    assert "One rank runs on cpu" in report.text
    assert report.code == 0


@pytest.mark.exhaustive
def test_it_finds_the_setting_that_cures_nccl_and_forgets_older_probes(empty_cache):
    (empty_cache / "probes").mkdir(parents=True)
    (stale := empty_cache / "probes" / "status.json").write_text("{}")
    cure = "NCCL_SHM_DISABLE=1"
    report = Report(Host(3, nccl="broken", gloo="no-transport", mask="2,0", nccl_cure=cure))
    assert report.gpus == [
        ("0", "cuda:1", "usable"),
        ("1", None, "hidden"),
        ("2", "cuda:0", "usable"),
    ]
    assert "unhandled system error" in report.backends["nccl"]["cause"]
    assert report.backends["nccl"]["fix"].startswith(f"Set {cure}, which cures it.")
    assert "unsupported gloo device" in report.backends["gloo"]["cause"]
    assert "For 2 ranks on cuda:0, cuda:1, auto picks shm." in report.text
    assert "config.learners(num_learners=2, num_gpus_per_learner=1)" in report.text
    assert 'Trainer(accelerator="cuda", devices=2, strategy="anyreduce")' in report.text
    assert report.code == 0
    assert not stale.exists()


@pytest.mark.exhaustive
def test_where_all_is_well_auto_picks_nccl():
    report = Report(Host(2, nccl="working", gloo="working"))
    assert [status["state"] for status in report.backends.values()] == ["works"] * 3
    assert not any(status["cause"] for status in report.backends.values())
    assert (report.diagnosis["auto"], report.code) == ("nccl", 0)
    assert "Direct copies between the GPUs: they work." in report.text


@pytest.mark.exhaustive
def test_a_pc_with_unlike_cards_and_broken_copies():
    sizes = {"memory": "24GiB,12GiB", "speed": "2G,0.5G", "link_rate": "40MB,10MB", "lanes": "16,4"}
    report = Report(Host(2, nccl="absent", wddm=True, peer_copies="corrupt", mask="1,0", **sizes))
    small, large = report.findings["cards"]
    assert small.pop("copy_bytes_per_second") < large.pop("copy_bytes_per_second") <= 40e6
    assert small.pop("speed") < large.pop("speed") == 1
    shared = {"copy_engines": 1, "pcie_generation": 4, "driver_model": "WDDM"}
    assert small == {"device": "cuda:0", "memory_bytes": 12 << 30, "pcie_lanes": 4, **shared}
    assert large == {"device": "cuda:1", "memory_bytes": 24 << 30, "pcie_lanes": 16, **shared}
    assert "WARNING Direct copies between the GPUs are broken" in report.text
    assert report.text.endswith("model = anyreduce.split(model, chunks=4)")
    assert report.code == 0


@pytest.mark.exhaustive
def test_a_gloo_that_crashes_only_on_gpu_tensors_is_told_apart():
    report = Report(Host(2, nccl="absent", gloo="crashes-on-gpu"), {"ANYREDUCE_BACKEND": "gloo"})
    assert "gloo works: only as anyreduce's. In stock Gloo, the probe on rank" in report.text
    assert "use `anyreduce run`" in report.backends["gloo"]["fix"]
    assert (report.diagnosis["auto"], report.code) == ("gloo", 0)


@pytest.mark.exhaustive
def test_an_nccl_that_hangs_whatever_is_set():
    report = Report(Host(2, nccl="hangs"), {"ANYREDUCE_PROBE_TIMEOUT": 5})
    assert "hung for 5 s" in report.backends["nccl"]["cause"]
    assert "None of NCCL_P2P_DISABLE=1, NCCL_SHM_DISABLE=1, NCCL_CUMEM" in report.text
    assert (report.diagnosis["auto"], report.code) == ("shm", 0)


def test_quotes_in_a_mask_fail():
    report = Report(Host(2, distributed=False, mask='"0,1"'))
    assert report.gpus == [("0", None, "unusable"), ("1", None, "unusable")]
    assert "Set CUDA_VISIBLE_DEVICES=0,1" in report.text
    assert report.code == 1


def test_an_old_driver_fails():
    report = Report(Host(1, distributed=False, old_driver=True))
    assert "The NVIDIA driver, 470.82.01, is too old for CUDA 13.0." in report.text
    assert "580 or newer" in report.text
    assert report.code == 1


@pytest.mark.exhaustive
def test_a_gpu_that_crashes_the_examination_does_not_condemn_the_next(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GPU_0_CRASHES)
    report = Report(Host(2, distributed=False), {"PYTHONPATH": tmp_path})
    assert report.gpus == [("0", "cuda:0", "unusable"), ("1", "cuda:1", "usable")]
    assert "cuda:0 fails: the process ended with exit code 9" in report.text
    assert report.code == 1


def test_the_driver_shows_gpus_that_a_cpu_only_wheel_cannot_see():
    require_simgpu("this needs a CPU-only torch")
    driver_alone = {"SIMGPU_COUNT": 1, "SIMGPU_DRIVER": "580.65.06", "CUDA_VISIBLE_DEVICES": None}
    path = os.pathsep.join([str(SIMGPU.with_name("bin")), os.environ["PATH"]])
    report = Report(env={**driver_alone, "PATH": path})
    assert report.gpus == [("0", None, "unusable")]
    assert "is a CPU-only build" in report.text
    assert report.code == 1


@pytest.mark.wine
@pytest.mark.parametrize(
    ("torch", "env", "words"),
    [
        (NO_TORCH, {}, "Visual C++ Redistributable"),
        ("import os; print('last words', flush=True); os._exit(9)", {}, "9, after printing: last"),
        ("import time; time.sleep(600)", SHORT_PROBE_TIMEOUT, "hung for 3 s"),
    ],
    ids=["raises", "crashes", "hangs"],
)
def test_a_torch_that_cannot_be_imported(torch, env, words):
    report = Report(torch=torch, env=env)
    assert "PROBLEM torch cannot be imported" in report.text
    assert words in report.text
    assert report.code == 1


@pytest.mark.skipif(sys.platform == "win32", reason="the tool is a shell script")
def test_a_driver_that_hangs(tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nsleep 600\n")
    tool.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.environ["PATH"]])
    report = Report(
        torch=NO_TORCH, env={"PATH": path, "CUDA_VISIBLE_DEVICES": None, **SHORT_PROBE_TIMEOUT}
    )
    assert "The GPU driver does not answer: nvidia-smi hung for 0.5 s" in report.text


@pytest.mark.wine
def test_the_json_holds_nothing_personal():
    user, host = "ada", socket.gethostname()
    env = {"USER": user, "LOGNAME": user, "USERNAME": user, "DATABASE_URL": "hunter2"}
    env |= {"ANYREDUCE_TOKEN": "hunter2", "NCCL_API_KEY": "hunter2", "NCCL_P2P_DISABLE": 1}
    env |= {"NCCL_DEBUG_FILE": f"/scratch/{user}/nccl.log"}
    error = f"{Path.home() / 'libtorch'} of {user} on {host}, in C:\\Users\\Ada L\\torch"
    report = Report(torch=f"raise OSError({error!a})", env=env)
    assert report.findings["torch_error"] == (
        f"OSError: {Path('~', 'libtorch')} of <user> on <host>, in C:\\Users\\<user>\\torch"
    )
    assert report.findings["variables"]["NCCL_P2P_DISABLE"] == "1"
    for private in ("hunter2", "DATABASE_URL", f"/{user}/", f'"{getpass.getuser()}"'):
        assert private not in report.json


@pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")
def test_wsl_and_containers_are_recognised(tmp_path):
    (kernel := tmp_path / "osrelease").write_text("5.15.167.4-microsoft-standard-WSL2\n")
    disguise = 'mount --bind "$0" /proc/sys/kernel/osrelease && exec "$@"'
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", disguise, kernel]
    if subprocess.run([*under, "true"]).returncode:
        unavailable("mount namespaces are not allowed")
    report = Report(torch=NO_TORCH, env={"KUBERNETES_SERVICE_HOST": "cluster"}, under=under)
    assert "WSL2, in a container (Kubernetes)" in report.text
