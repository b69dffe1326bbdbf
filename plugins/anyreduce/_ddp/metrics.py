"""Syncs torchmetrics without torch.distributed, where it silently gives each rank's own value."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyreduce._backends.interface import Backend, gather_objects
from anyreduce._patch import replace
from anyreduce._table import install_on_import
from anyreduce._torch.table import OUR_AVERAGING


def redirect_torchmetrics(backend: Backend) -> contextlib.ExitStack:
    """Have metrics sync over `backend`, as they would over a default process group.

    The class is changed and not its instances, so none is missed and none is pickled with ours.
    """
    if importlib.util.find_spec("torchmetrics") is None:
        return contextlib.ExitStack()
    from torchmetrics.metric import Metric, jit_distributed_available

    install_on_import(OUR_AVERAGING)
    stock = Metric.sync

    @functools.wraps(stock)
    def sync(
        self: Metric,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: object = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        if (distributed_available or self.distributed_available_fn) is jit_distributed_available:
            dist_sync_fn = dist_sync_fn or functools.partial(_gather_uneven, backend)
            distributed_available = lambda: True  # noqa: E731
        stock(self, dist_sync_fn, process_group, should_sync, distributed_available)

    return replace(Metric, "sync", sync)


def _gather_uneven(backend: Backend, tensor: Tensor, group: object = None) -> list[Tensor]:
    layouts = gather_objects(backend, (tuple(tensor.shape), tensor.dtype))
    # A rank that saw no data offers a flat, empty float tensor, whatever the others hold.
    filled = [layout for layout in layouts if math.prod(layout[0])]
    gathered = []
    for rank, (shape, dtype) in enumerate(layouts):
        if filled and not math.prod(shape):
            shape, dtype = (0, *filled[0][0][1:]), filled[0][1]
        own = rank == backend.rank and tensor.numel()
        gathered.append(tensor if own else torch.empty(shape, dtype=dtype, device=tensor.device))
        backend.broadcast(gathered[-1], rank)
    return gathered
