"""`anyreduce enable` and `disable`, each in an environment of its own."""

import json
import os
import shutil
import subprocess

import pytest

from tests.released.stored import each_release_with, unpacked
from tests.support.machines import Host
from tests.support.processes import Job
from tests.support.pythons import embedded_python, site_packages, virtual_environment

IS_HOOKED = "import sys; print(getattr(sys.modules.get('_anyreduce_hook'), 'started', False))"
ASKS_FOR_NCCL = """
import atexit
atexit.register(lambda: print("at exit", dist.get_world_size()))
import torch.distributed as dist
dist.init_process_group("nccl", "tcp://127.0.0.1:0", rank=0, world_size=1)
"""


def call(python, *arguments, **variables):
    return subprocess.run(
        [python, *arguments],
        env={**os.environ, "PYTHONPATH": "", "PYTHONIOENCODING": "utf-8", **variables},
        cwd=python.parent,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )


def output_of(python, *arguments, **variables):
    done = call(python, *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return (done.stdout + done.stderr).strip()


@pytest.fixture
def enabled(tmp_path):
    python = virtual_environment(tmp_path)
    assert output_of(python, "-c", IS_HOOKED) == "False"
    assert "Enabled for" in output_of(python, "-m", "anyreduce", "enable")
    return python


def assert_served(python):
    output = output_of(python, "-I", "-c", ASKS_FOR_NCCL)
    assert 'init_process_group("nccl") is served by shm' in output
    assert "at exit 1" in output


def test_a_plain_python_is_served(enabled):
    assert_served(enabled)


def test_on_a_gpu_it_tries_gloo_so_that_no_program_has_to(tmp_path, empty_cache):
    python, host = virtual_environment(tmp_path), Host(1, gloo="working")
    code = """
import sys, torch.distributed as dist
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("a child"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("_anyreduce_hook" in sys.modules)
"""
    with Job(host=host) as job:
        for arguments in (("-m", "anyreduce", "enable"), ("-c", code)):
            job.wait([job.start(*arguments, python=python)])
        assert job.output().split()[-1] == "True"


@each_release_with("hook.zip")
def test_the_hook_that_a_release_left_serves_and_can_be_disabled(release, tmp_path):
    python = virtual_environment(home := tmp_path / "env")
    shutil.copytree(unpacked(release, "hook", tmp_path)[0], site_packages(home), dirs_exist_ok=True)
    assert_served(python)
    assert "Disabled for" in output_of(python, "-m", "anyreduce", "disable")
    assert output_of(python, "-c", IS_HOOKED) == "False"


def test_disable_leaves_nothing_and_both_can_be_repeated(enabled, tmp_path):
    output_of(enabled, "-m", "anyreduce", "enable")
    assert output_of(enabled, "-c", IS_HOOKED, PYTHONDONTWRITEBYTECODE="") == "True"
    assert "Disabled for" in output_of(enabled, "-m", "anyreduce", "disable")
    assert "not enabled" in output_of(enabled, "-m", "anyreduce", "disable")
    assert output_of(enabled, "-c", IS_HOOKED) == "False"
    assert [path.name for path in site_packages(tmp_path).rglob("*.*")] == ["packages.pth"]


def test_without_torch_it_imports_nothing_more(enabled):
    listing = "-c", "import sys; print(*sys.modules)"
    during = set(output_of(enabled, *listing).split())
    output_of(enabled, "-m", "anyreduce", "disable")
    assert during - set(output_of(enabled, *listing).split()) <= {"_anyreduce_hook", "atexit"}


def test_the_variable_switches_it_off_but_not_under_run(enabled):
    for value, hooked in {"1": False, '"1" ': False, "True": False, "0 ": True, "": True}.items():
        assert output_of(enabled, "-c", IS_HOOKED, ANYREDUCE_DISABLE=value) == str(hooked)
    under_run = "-m", "anyreduce", "run", enabled, "-c", IS_HOOKED
    assert output_of(enabled, *under_run, ANYREDUCE_DISABLE="1") == "True"


def test_it_is_harmless_after_uninstalling(enabled, tmp_path):
    (site_packages(tmp_path) / "packages.pth").unlink()
    (site_packages(tmp_path) / "torch.py").write_text("print('torch')")
    assert output_of(enabled, "-c", "import torch") == "torch"


def test_doctor_shows_it_also_where_torch_is_broken(enabled):
    (enabled.parent / "torch.py").write_text("raise ImportError('broken')")
    doctor = enabled, "-m", "anyreduce", "doctor"
    assert "yes, for every Python" in call(*doctor).stdout
    assert "ANYREDUCE_DISABLE switches it off" in call(*doctor, ANYREDUCE_DISABLE="1").stdout
    output_of(enabled, "-m", "anyreduce", "disable")
    assert json.loads(call(*doctor, "--json").stdout)["findings"]["enabled"] == "off"


@pytest.mark.wine
def test_an_embedded_python_and_its_children(tmp_path):
    python = embedded_python(tmp_path)
    output_of(python, "-m", "anyreduce", "enable")
    assert output_of(python, "-c", IS_HOOKED) == "True"
    assert output_of(python, "-m", "anyreduce", "run", python, "-c", IS_HOOKED) == "True"


@pytest.mark.wine
def test_an_embedded_python_without_site_is_refused(tmp_path):
    done = call(embedded_python(tmp_path, with_site=False), "-m", "anyreduce", "enable")
    assert done.returncode == 2
    assert "add the line `import site`" in done.stderr
    assert list(tmp_path.rglob("_anyreduce_hook*")) == []


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    python = virtual_environment(tmp_path)
    (site_packages(tmp_path) / "_anyreduce_hook.py").mkdir()  # Permissions would not stop root.
    done = call(python, "-m", "anyreduce", "enable")
    assert done.returncode == 2
    assert f"Cannot change {site_packages(tmp_path)}" in done.stderr
    assert output_of(python, "-c", IS_HOOKED) == "False"
