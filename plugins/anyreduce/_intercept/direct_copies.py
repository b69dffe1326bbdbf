"""Tries direct copies between GPUs before DataParallel or a device_map relies on them.

It is installed in the middle of `import torch`, so it does not import torch at the top.
"""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anyreduce._patch import Stock
from anyreduce._table import Handler, install_on_import
from anyreduce._torch.compiling import never_compiled
from anyreduce._torch.table import PAST_NCCL


@never_compiled()
class _Copies:
    def are_broken(self, devices: Iterable[object]) -> bool:
        """Whether they are, among these devices. If so, they go through the host from now on."""
        found = (re.fullmatch(r"(?:cuda:)?(\d+)", str(each)) for each in devices)
        gpus = frozenset(int(match[1]) for match in found if match)
        return len(gpus) > 1 and _try(gpus)


@functools.cache
def _try(gpus: frozenset[int]) -> bool:
    import torch

    from anyreduce._split.peer_copies import ensure_sound_copies

    cards = tuple(torch.device("cuda", gpu) for gpu in sorted(gpus))
    with contextlib.suppress(RuntimeError):  # A GPU is full, and this batch may not need it.
        if torch.cuda.is_available() and ensure_sound_copies(cards, trust_untried=True):
            _sum_without_nccl()
            return True
    return False


@functools.cache
def _sum_without_nccl() -> None:
    install_on_import(PAST_NCCL, {"is_available": lambda stock, tensors: False})


def _scatter(stock: Stock, tensor: Any, devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    _Copies().are_broken(devices or ())
    return stock(tensor, devices, *args, **kwargs)


def _broadcast(
    stock: Stock, tensors: Sequence[Any], devices: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    if _Copies().are_broken(devices):  # Stock would use NCCL, and so the same broken path.
        return [[tensor.detach().cuda(device) for tensor in tensors] for device in devices]
    return stock(tensors, devices, *args, **kwargs)


def _dispatch_model(
    stock: Stock, model: Any, device_map: Mapping[str, object], *args: Any, **kwargs: Any
) -> Any:
    _Copies().are_broken(device_map.values())
    return stock(model, device_map, *args, **kwargs)


HANDLERS: dict[str, Handler] = {
    "scatter": _scatter,
    "broadcast_coalesced": _broadcast,
    "dispatch_model": _dispatch_model,
}
