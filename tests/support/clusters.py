"""A Ray cluster on this machine. It imports no adapter."""

import contextlib
import os
import subprocess

import psutil
import ray
import torch

from tests.support.ray_worker import fork_workers


@contextlib.contextmanager
def cluster(**resources):
    resources = {"num_cpus": 2, "num_gpus": torch.cuda.device_count(), **resources}
    if "WINEPREFIX" in os.environ:  # Wine cannot send Ctrl-Break, which Ray stops processes with.
        ray._private.services.ConsolePopen.terminate = subprocess.Popen.terminate
    fork_workers()
    ray.init(include_dashboard=False, object_store_memory=100 << 20, **resources)
    try:
        yield
    finally:
        agents = list(_dashboard_agents())
        ray.shutdown()
        # An old raylet sometimes aborts at the news of its own shutdown, and leaves its agent.
        for agent in agents:
            with contextlib.suppress(psutil.NoSuchProcess):
                agent.kill()


def _dashboard_agents():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any(word.endswith("ray/dashboard/agent.py") for word in process.cmdline()):
                yield process


def living_actors():
    """Apart from those with a name, which Ray Data keeps for the whole cluster."""
    actors = [actor for actor in ray._private.state.actors().values() if not actor["Name"]]
    return [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]
