"""Gives remote learners or workers a RendezvousConfig, in place of Ray Train's process group."""

import dataclasses
import os
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from typing_extensions import override

from anyreduce import AnyReduceError
from anyreduce._adapter import BACKEND_VARIABLE, LOOPBACK, RendezvousConfig, host_id
from anyreduce_rllib._upstream.cluster import never_start_a_cluster

# Each rank has an actor process to itself.
_config: RendezvousConfig | None = None


class RendezvousBackendConfig(BackendConfig):
    @property
    @override
    def backend_cls(self) -> type[Backend]:
        return _RendezvousBackend


class _RendezvousBackend(Backend):
    @override
    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        """Prepare the learners' actors from the driver, before their Learners are built."""
        worker_group.execute(never_start_a_cluster)
        if (backend := os.environ.get(BACKEND_VARIABLE)) is not None:
            worker_group.execute(_set_backend_variable, backend)
        share_rendezvous_config(worker_group)


def share_rendezvous_config(worker_group: Any) -> None:
    """Store a RendezvousConfig in each of Ray Train's actors."""
    ranks = len(worker_group)
    if ranks == 1:
        return
    one_host = len(set(worker_group.execute(host_id))) == 1
    config = worker_group.execute_single(0, _listen, ranks, one_host)
    ray.get(
        [
            worker_group.execute_single_async(rank, _store, config.for_rank(rank))
            for rank in range(ranks)
        ]
    )


def own_rendezvous_config() -> RendezvousConfig:
    if _config is None:
        raise AnyReduceError(
            "This Learner is one of several, but was built on its own. "
            "Use config.build_learner_group(), or num_learners=0."
        )
    return _config


def _listen(ranks: int, one_host: bool) -> RendezvousConfig:
    global _config
    _config = RendezvousConfig.listening(
        ranks, LOOPBACK if one_host else ray.util.get_node_ip_address()
    )
    return dataclasses.replace(_config, listener=None)


def _store(config: RendezvousConfig) -> None:
    global _config
    _config = _config or config  # Rank 0's own has the listener.


def _set_backend_variable(backend: str) -> None:
    os.environ[BACKEND_VARIABLE] = backend  # Actors have the cluster's environment.
