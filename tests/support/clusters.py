"""A Ray cluster on this machine. It imports no adapter."""

import contextlib
import os
import subprocess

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
        ray.shutdown()


def living_actors():
    """Apart from those with a name, which Ray Data keeps for the whole cluster."""
    actors = [actor for actor in ray._private.state.actors().values() if not actor["Name"]]
    return [actor["ActorClassName"] for actor in actors if actor["State"] != "DEAD"]
