"""Checks the values that a stock group returns, on the GPUs that the script really uses.

Most scripts choose their GPU after they have opened the group, and may still set
CUDA_VISIBLE_DEVICES or fork. Their group is checked just before its first collective on a GPU.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _disable_current_modes

from anyreduce._backends.self_test import LIBRARY_ELEMENTS, check_values
from anyreduce._errors import BackendError
from anyreduce._patch import replace
from anyreduce._queue.streams import gpu_among
from anyreduce._table import install_on_import
from anyreduce._torch.table import UNCHECKED_NCCL

_unchecked = weakref.WeakSet[dist.ProcessGroup]()
_patches: list[contextlib.ExitStack] = []


@dataclasses.dataclass
class _StockGroup:
    group: Any
    rank: int
    world_size: int

    def all_reduce(self, tensor: torch.Tensor, op: str) -> None:
        self.group.allreduce([tensor]).wait()

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self.group.broadcast([tensor], options).wait()


def check_now(group: dist.ProcessGroup, device: torch.device) -> None:
    elements = LIBRARY_ELEMENTS if device.type == "cuda" else 1000
    with _disable_current_modes():
        check_values(_StockGroup(group, group.rank(), group.size()), device, elements)


def check_at_first_use(group: dist.ProcessGroup) -> None:
    _unchecked.add(group)
    if not _patches:
        install_on_import(UNCHECKED_NCCL)
        for row in filter(lambda row: row.applies, UNCHECKED_NCCL):
            owner = row.resolve()
            for name in row.names.split():
                _patches.append(replace(owner, name, _checking(getattr(owner, name))))


def is_unchecked(group: object) -> bool:
    return group in _unchecked


def _checking(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = gpu_among([*args, *kwargs.values()]) if group in _unchecked else None
        # A result cannot be read inside a batch of calls, nor in a graph's capture.
        if device and not (
            group in c10d._world.pg_coalesce_state or torch.cuda.is_current_stream_capturing()
        ):
            _check_first(group, device)
        while _patches and not _unchecked:
            _patches.pop().close()
        return stock(group, *args, **kwargs)

    return call


def _check_first(group: dist.ProcessGroup, device: torch.device) -> None:
    _unchecked.discard(group)
    try:
        check_now(group, device)
    except BackendError as error:
        check_at_first_use(group)  # A script that catches this must not go on to use the group.
        raise BackendError(
            f"On {device}, NCCL {error}, in a check before the script's first collective.\n"
            "Set ANYREDUCE_BACKEND=shm, or gloo for several hosts. doctor may find a cure."
        ) from None
