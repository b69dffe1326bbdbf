"""Introduces remote learners or workers to each other, in place of Ray Train's process group."""

import dataclasses
import os
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from typing_extensions import override

from anyreduce import AnyReduceError
from anyreduce._devices.discovery import host_id
from anyreduce._options import BACKEND_VARIABLE
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.sockets import LOOPBACK
from anyreduce_rllib._upstream.cluster import never_start_a_cluster

# Each rank has an actor process to itself.
_invitation: RendezvousConfig | None = None


class RendezvousBackendConfig(BackendConfig):
    @property
    @override
    def backend_cls(self) -> type[Backend]:
        return _RendezvousBackend


class _RendezvousBackend(Backend):
    @override
    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        """Runs in the driver, when the learners exist and before they are built."""
        worker_group.execute(never_start_a_cluster)
        if (backend := os.environ.get(BACKEND_VARIABLE)) is not None:
            worker_group.execute(_take_the_drivers_backend, backend)
        introduce(worker_group)


def introduce(worker_group: Any) -> None:
    """Leave an invitation in each of Ray Train's actors."""
    ranks = len(worker_group)
    if ranks == 1:
        return
    one_host = len(set(worker_group.execute(host_id))) == 1
    invitation = worker_group.execute_single(0, _issue, ranks, one_host)
    ray.get(
        [
            worker_group.execute_single_async(rank, _accept, invitation.for_rank(rank))
            for rank in range(ranks)
        ]
    )


def own_rendezvous_config() -> RendezvousConfig:
    if _invitation is None:
        raise AnyReduceError(
            "This Learner is one of several, but was built on its own. "
            "Use config.build_learner_group(), or num_learners=0."
        )
    return _invitation


def _issue(ranks: int, one_host: bool) -> RendezvousConfig:
    global _invitation
    _invitation = RendezvousConfig.issue(
        ranks, LOOPBACK if one_host else ray.util.get_node_ip_address()
    )
    return dataclasses.replace(_invitation, listener=None)


def _accept(invitation: RendezvousConfig) -> None:
    global _invitation
    _invitation = _invitation or invitation  # Rank 0's own has the listener.


def _take_the_drivers_backend(backend: str) -> None:
    os.environ[BACKEND_VARIABLE] = backend  # Actors have the cluster's environment.
