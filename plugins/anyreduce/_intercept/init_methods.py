"""Finds the other ranks, by whichever means a script gave to init_process_group."""

import os
import socket
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from anyreduce._devices.discovery import host_id
from anyreduce._errors import OptionError
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.environment import (
    config_from_address,
    job_token,
    read_address,
    read_integer,
)
from anyreduce._rendezvous.sockets import LOOPBACK


def config_from_url(url: str, rank: int, world_size: int, timeout: float) -> RendezvousConfig:
    """Read env:// or tcp://. Our rendezvous takes their port, and needs no libuv."""
    parts = urlparse(url)
    query = dict(parse_qsl(parts.query))
    rank, world_size = int(query.get("rank", rank)), int(query.get("world_size", world_size))
    if parts.scheme == "env":
        rank = rank if rank >= 0 else read_integer("RANK")
        world_size = world_size if world_size >= 0 else read_integer("WORLD_SIZE")
    _require_rank(rank, world_size)
    if world_size == 1:  # Such a script may name port 0.
        return RendezvousConfig.listening(1, LOOPBACK)

    if parts.scheme == "env":
        address, port = read_address()
    elif parts.hostname and parts.port:
        address, port = parts.hostname, parts.port
    else:
        raise OptionError(f"init_method={url!r} lacks a host or a port. Use tcp://127.0.0.1:29500.")
    local_world_size = read_integer("LOCAL_WORLD_SIZE", default=0)
    # The launcher's count says nothing about a group that the script has sized for itself.
    if world_size != read_integer("WORLD_SIZE", default=0):
        local_world_size = 0
    return config_from_address(rank, world_size, address, port, local_world_size, timeout)


def open_store(url: str, rank: int, world_size: int, timeout: float) -> tuple[dist.Store, int, int]:
    """Return the store, rank and size for file://, or a scheme that a library registered."""
    deadline = timedelta(seconds=timeout)
    store, rank, world_size = next(dist.rendezvous(url, rank, world_size, timeout=deadline))
    store.set_timeout(deadline)
    return dist.PrefixStore("default_pg", store), rank, world_size


def config_from_store(
    store: dist.Store, rank: int, world_size: int, timeout: float
) -> RendezvousConfig:
    _require_rank(rank, world_size)
    return RendezvousConfig.through_store(
        store, rank, world_size, _address_of_rank_0(store, rank, world_size), job_token(), timeout
    )


def _address_of_rank_0(store: dist.Store, rank: int, world_size: int) -> str:
    """Find out through the store, which may be shared between hosts and does not say so."""
    round_ = store.add(f"anyreduce/hosts/{rank}", 1)
    store.set(f"anyreduce/host/{round_}/{rank}", f"{host_id()} {socket.gethostname()}")
    hosts = [store.get(f"anyreduce/host/{round_}/{r}").decode() for r in range(world_size)]
    if len(set(hosts)) == 1:
        return LOOPBACK
    named = os.environ.get("MASTER_ADDR", "").strip()
    return named if named not in ("", LOOPBACK, "localhost") else hosts[0].split()[-1]


def _require_rank(rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise OptionError(
            f"init_process_group() was given rank={rank} and world_size={world_size}.\n"
            "Give it both, with ranks counted from 0."
        )
