import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support", "tests.lightning.models")

from tests.support.forkserver import FOLDER_VARIABLE  # noqa: E402
from tests.support.site.other_gpus import hide_other_gpus  # noqa: E402

pytest_plugins = ["tests.support.shared_cluster", "tests.support.tiers"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The first are run by tests/rigs/test_rigs.py, and the second by `nox -s installed`.
_RUN_ONLY_WITH = {"rigs/simgpu": "SIMGPU_LIBRARY", "installed": "TORCH_REQUIREMENT"}
collect_ignore = [folder for folder, name in _RUN_ONLY_WITH.items() if name not in os.environ]

_SITE = Path(__file__).with_name("support") / "site"
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RAY_ADDRESS")


def pytest_configure(config):
    hide_other_gpus(torch)
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):  # xdist's workers share fork servers, and probes.
        folder = tempfile.TemporaryDirectory(prefix="tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ[FOLDER_VARIABLE] = folder.name
        # Without this file, ray.init() asks cloud-metadata services where it is running.
        Path(folder.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two cores carry one Ray cluster at a time, so one of xdist's workers runs them all."""
    for item in items:
        if "rllib" in item.nodeid and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session", autouse=True)
def _stay_on_loopback():
    """For every process that a test starts, also where there are no network namespaces."""
    home = Path(os.environ[FOLDER_VARIABLE])
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ:
            if name.startswith("ANYREDUCE_") or name in _LAUNCHER_VARIABLES:
                patch.delenv(name)
        # Set by importing Lightning, as collecting its tests has done.
        patch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
        variables = {
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(_SITE)])),
            "HOME": home,
            "USERPROFILE": home,
            "ANYREDUCE_CACHE_DIR": home / "Zoë 长 cache",
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # Makes the node's address 127.0.0.1.
            "RAY_worker_niceness": 0,
            "RAY_prestart_worker_first_driver": 0,
            "OMP_NUM_THREADS": 1,
            "PYTHONIOENCODING": "cp437",  # The console of cmd.exe.
        }
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.setattr(sys, "path", [*sys.path, str(_SITE)])  # anyreduce's own children get this.
        yield


@pytest.fixture(autouse=True)
def _restore_the_environment():
    """Importing a framework sets variables, which would reach the processes of later tests."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A probe cache of this test's own."""
    monkeypatch.setenv("ANYREDUCE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
