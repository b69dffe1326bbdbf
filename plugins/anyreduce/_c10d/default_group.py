"""Registers our groups with torch.distributed, and opens one as the default group."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from anyreduce._backends.interface import Backend
from anyreduce._c10d.group_base import GroupBase, Identity, name_in_torch, open_subgroup
from anyreduce._c10d.patches import install_patches
from anyreduce._c10d.process_group import ProcessGroup
from anyreduce._errors import BackendError
from anyreduce._patch import setting
from anyreduce._plan import Plan

_next_group = contextvars.ContextVar[GroupBase | None]("next_group", default=None)


def open_default_group(plan: Plan, backend: Backend, store: dist.TCPStore) -> Callable[[], None]:
    """Make `backend` the default group, and return what undoes that."""
    with offering(plan, backend, store):
        dist.init_process_group(
            name_in_torch(plan),
            store=store,
            rank=backend.rank,
            world_size=backend.world_size,
            timeout=timedelta(seconds=backend.timeout),
        )
    return closer_of_default_group(backend)


@contextlib.contextmanager
def offering(plan: Plan, backend: Backend, store: dist.TCPStore) -> Iterator[GroupBase]:
    """Inside the block, torch gets a group over `backend` when it asks for `name_in_torch`."""
    _register(name := name_in_torch(plan))
    on_a_gpu = plan.ranks[backend.rank].device.startswith("cuda")
    identity = Identity(name, ("cuda", "cpu") if on_a_gpu else ("cpu", "cuda"))
    with setting(_next_group, group := ProcessGroup(plan, backend, store, identity)):
        yield group


def closer_of_default_group(backend: Backend) -> Callable[[], None]:
    opened = weakref.ref(dist.group.WORLD)

    def destroy() -> None:
        for subgroup in backend.family()[1:]:  # Older torch closes none.
            subgroup.close()
        if dist.is_initialized() and dist.group.WORLD is opened():
            dist.destroy_process_group()

    return destroy


@functools.cache
def _register(name: str) -> None:
    install_patches()
    dist.Backend.register_backend(name, create_group, extended_api=True, devices=["cpu", "cuda"])


def create_group(options: Any, _: object) -> GroupBase:
    if offered := _next_group.get():
        return offered
    if not isinstance(default := dist.group.WORLD, GroupBase):
        raise BackendError("No group of anyreduce's is open. Call anyreduce.init() first.")
    names = options.global_ranks_in_group or range(options.group_size)
    place = options.store, options.group_rank, names
    return default.over(open_subgroup(default._backend, *place, options.timeout.total_seconds()))
