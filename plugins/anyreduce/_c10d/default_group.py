"""Registers a Backend with torch.distributed, and opens it as the default group."""

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from anyreduce._backends.base import Backend
from anyreduce._c10d.fsdp import prefetch_in_background
from anyreduce._c10d.group_base import DEVICE_TYPES, open_subgroup
from anyreduce._c10d.process_group import ProcessGroup

# For each registered name, what makes the Backend of torch's next group.
_factories: dict[str, Callable[[dist.Store, int, int, float], Backend]] = {}
_store_addresses: dict[str, tuple[str, int]] = {}


def open_default_group(
    name: str, backend: Backend, store: dist.TCPStore, timeout: float
) -> Callable[[], None]:
    """Make `backend` the default group, and return what undoes that."""
    prefetch_in_background()
    name = f"anyreduce_{name}"
    if name not in _factories:

        def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
            opened = _factories[name](store, rank, size, timeout.total_seconds())
            return ProcessGroup(name, opened, _store_addresses[name])

        dist.Backend.register_backend(name, create, devices=list(DEVICE_TYPES))

    _factories[name], _store_addresses[name] = lambda *_: backend, (store.host, store.port)
    try:
        dist.init_process_group(
            name,
            store=store,
            rank=backend.rank,
            world_size=backend.world_size,
            timeout=timedelta(seconds=timeout),
        )
    finally:
        _factories[name] = functools.partial(open_subgroup, backend)
    opened = weakref.ref(dist.group.WORLD)

    def destroy() -> None:
        for subgroup in list(backend.subgroups):  # Older torch closes none.
            subgroup.close()
        if dist.is_initialized() and dist.group.WORLD is opened():
            dist.destroy_process_group()

    return destroy
