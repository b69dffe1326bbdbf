"""A pytest plugin: tests on the same `host` take turns in one driver, with one Ray cluster."""

import itertools
import os
import pickle
from pathlib import Path

import pytest

from tests.support import worker
from tests.support.processes import TIMEOUT, Job, wait_until

_driver = None


@pytest.fixture
def in_cluster(host):
    """Calls a function in a process that has a cluster running, and returns its result."""

    def call(function, *args):
        global _driver
        _driver = _driver or _Driver(host)
        try:
            return _driver.call(function, args)
        except BaseException:
            _close(has_failed=True)
            raise

    return call


def _host_of(item):
    is_sharing = "in_cluster" in getattr(item, "fixturenames", ())
    return str(item.callspec.params["host"]) if is_sharing else ""


def pytest_collection_modifyitems(items):
    items.sort(key=_host_of)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    yield
    if _driver and _host_of(nextitem) != _host_of(item):
        _close(has_failed=False)


def _close(has_failed):
    global _driver
    job, _driver = _driver.job, None
    with job:
        if not has_failed:
            (job.folder / "stop").touch()
            job.results(1)


class _Driver:
    def __init__(self, host):
        self.job, self._calls = Job(_serve, host=host), itertools.count()
        self._process = self.job.start(preload="rllib")

    def call(self, function, args):
        (folder := self.job.folder / f"call-{next(self._calls)}").mkdir()
        (folder / "call").write_bytes(pickle.dumps((function, args, {})))
        (folder / "ready").touch()
        wait_until(lambda: (folder / "done").exists() or self._process.poll() is not None, TIMEOUT)
        assert (folder / "done").exists(), "the driver has ended"
        self.job.assert_no_card_is_wasted()
        return worker.read_outcome(folder / "outcome-0")


def _serve():
    from tests.support.clusters import cluster, living_actors

    top = Path.cwd()
    with cluster(num_cpus=6):
        for folder in (top / f"call-{number}" for number in itertools.count()):
            wait_until(lambda f=folder: (f / "ready").exists() or (top / "stop").exists(), TIMEOUT)
            if not folder.exists():
                return
            os.chdir(folder)
            if worker.call(folder):
                wait_until(lambda: not living_actors())  # They would hold the next test's GPU.
            os.chdir(top)
            (folder / "done").touch()
