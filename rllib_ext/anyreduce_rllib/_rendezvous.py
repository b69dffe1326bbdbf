"""Gives remote learners or workers a RendezvousConfig, in place of Ray Train's process group."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection
from typing import Any

import ray
from ray._private import auto_init_hook
from ray.train.backend import Backend, BackendConfig
from typing_extensions import override

from anyreduce import AnyReduceError
from anyreduce._adapter import LOOPBACK, VARIABLES, RendezvousConfig, host_id, replace

# Calls a function of one argument, which it ignores, in the actors of some ranks.
Call = Callable[[Callable[[Any], Any], Collection[int]], list[Any]]
HasExited = Callable[[int], bool] | None  # Given a rank.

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
        prepare_learners(calls_through(worker_group), len(worker_group))


def prepare_learners(call: Call, ranks: int, has_exited: HasExited = None) -> None:
    """Prepare the learners' actors from the driver, before they open a group."""
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    call(lambda _: _prepare(variables), range(ranks))
    share_config(call, ranks, has_exited)


def own_rendezvous_config() -> RendezvousConfig:
    if _config is None:
        raise AnyReduceError(
            "This Learner is one of several, but was built on its own. "
            "Use config.build_learner_group(), or num_learners=0."
        )
    return _config


def calls_through(worker_group: Any) -> Call:
    def call(function: Callable[[Any], Any], ranks: Collection[int]) -> list[Any]:
        start = worker_group.execute_single_async
        return ray.get([start(rank, lambda: function(None)) for rank in ranks])

    return call


def share_config(call: Call, ranks: int, has_exited: HasExited = None) -> None:
    """Store a RendezvousConfig in each actor."""
    if ranks == 1:
        return
    one_host = len(set(call(lambda _: host_id(), range(ranks)))) == 1
    (config,) = call(lambda _: _listen(ranks, one_host, has_exited), [0])
    for rank in range(1, ranks):
        call(functools.partial(_store, config.for_rank(rank)), [rank])


def _listen(ranks: int, one_host: bool, has_exited: HasExited) -> RendezvousConfig:
    address = LOOPBACK if one_host else ray.util.get_node_ip_address()
    config = RendezvousConfig.listening(ranks, address)
    _store(config := dataclasses.replace(config, has_exited=has_exited))
    return config.for_rank(0)


def _store(config: RendezvousConfig, *_: object) -> None:
    global _config
    if _config and _config.listener:  # From a restart that went no further.
        _config.listener.close()
    _config = config


def _prepare(variables: dict[str, str]) -> None:
    # Ray Data's iterators would start a new cluster as a learner exits.
    replace(auto_init_hook, "enable_auto_connect", False)
    os.environ.update(variables)  # Actors have the cluster's environment.
