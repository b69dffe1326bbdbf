"""Asks Ray's internals what kind of process and cluster this is."""

import os

import ray
from ray._private import auto_init_hook, state, worker

from anyreduce._adapter import replace, require_attributes

require_attributes(worker, "_global_node", "global_worker", "WORKER_MODE")
require_attributes(state.state, "get_cluster_config")


def in_ray_worker() -> bool:
    return ray.is_initialized() and worker.global_worker.mode == worker.WORKER_MODE


def never_start_a_cluster() -> None:
    """Turn off Ray's auto-init, which Ray Data's iterators would trigger as a learner exits."""
    replace(auto_init_hook, "enable_auto_connect", False)


def cluster_is_this_process() -> bool:
    """Whether ray.init() here started the cluster, which is then this machine and no other."""
    node = worker._global_node
    return node is not None and node.is_head()


def cluster_can_grow() -> bool:
    if cluster_is_this_process():
        return False
    # The cluster launcher and KubeRay leave these marks, also with the older autoscaler.
    launched = os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    if launched or "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return True
    config = state.state.get_cluster_config()
    limits = [group.max_count for group in config.node_group_configs] if config else []
    return -1 in limits or sum(limits) > sum(node["Alive"] for node in ray.nodes())
