"""The group that this process is in.

As with stock DDP, it outlives fit(): users go on to test(), save, or make another Trainer. It is
kept here and not on the strategy, which Lightning pickles.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch.distributed as dist

from anyreduce import Group
from anyreduce._backends.shm.transport import Shm
from anyreduce._group import collectives_of, uses_torch_distributed

_group: Group | None = None
_request: object = None


def current() -> Group | None:
    if _group is None or collectives_of(_group).closed:
        return None
    if uses_torch_distributed(_group.plan) and not dist.is_initialized():
        return None
    return _group


def reuse_or_open(request: object, open_group: Callable[[], Group]) -> Group:
    global _group, _request
    if (group := current()) and request == _request:
        return group
    if _group:
        _group.close()
    _group, _request = open_group(), request
    return _group


def patient_barrier() -> AbstractContextManager[None] | None:
    """Over shm, a block at whose end the ranks meet, however long one takes to download data."""
    group = current()
    collectives = group and collectives_of(group)
    return _barrier_at_exit(collectives) if isinstance(collectives, Shm) else None


@contextlib.contextmanager
def _barrier_at_exit(shm: Shm) -> Iterator[None]:
    yield
    with shm.without_timeout():
        shm.barrier()
