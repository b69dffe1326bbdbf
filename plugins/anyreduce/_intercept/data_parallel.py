"""Tells a program with nn.DataParallel what would help it, and keeps its copies right."""

import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyreduce._devices.discovery import built_with
from anyreduce._intercept import idle_gpus
from anyreduce._log import note_once
from anyreduce._patch import Stock
from anyreduce._split.peer_copies import ensure_sound_copies
from anyreduce._table import Handler, install_on_import
from anyreduce._torch.compiling import never_compiled
from anyreduce._torch.table import DATA_PARALLEL_CALLS, DATA_PARALLEL_COPIES

_SPLIT = "`model = anyreduce.split(model)`"


def serve(wrapper: "torch.nn.DataParallel[Any]") -> None:
    """For a new wrapper over several GPUs. A program may never call it, so none is touched yet."""
    note_once(
        "this program uses nn.DataParallel, which keeps the whole model on each GPU and is often "
        f"no faster than one. anyreduce cannot speed that up. {_advice(len(wrapper.device_ids))}"
    )
    _check_before_scatter()


def _advice(gpus: int) -> str:
    can_start_ranks = "distributed" in built_with() and "RANK" not in os.environ
    in_notebook = "ipykernel" in sys.modules
    start = f"start it with `anyreduce run -n {gpus} SCRIPT`"
    if in_notebook:
        start = f"put the training in a function, and call `anyreduce.launch(train, {gpus})`"
    # Transformers' Trainer is built on Accelerate, and takes DataParallel if it is not a rank.
    accelerate = sys.modules.get("accelerate.state")
    if not (accelerate and accelerate.is_initialized()):
        other = f" If the script has a mode for torchrun, {start} instead."
        other *= can_start_ranks and not in_notebook
        return f"Write {_SPLIT} in its place, with chunks=4 to keep the GPUs busy.{other}"
    if can_start_ranks:
        return f"For a process on each GPU, {start}. The batch size stays the same."
    return f"Give the trainer {_SPLIT}, and it will not use DataParallel."


@never_compiled()
class _Copies:
    def __init__(self) -> None:
        self._checked: set[frozenset[int]] = set()

    def check(self, gpus: Sequence[int]) -> None:
        if (key := frozenset(gpus)) in self._checked:
            return
        self._checked.add(key)
        idle_gpus.note_data_parallel()
        cards = tuple(torch.device("cuda", gpu) for gpu in sorted(key))
        with contextlib.suppress(RuntimeError):  # A GPU is full, and this batch may not need it.
            if ensure_sound_copies(cards, trust_untried=True):
                _avoid_nccl()


@functools.cache
def _check_before_scatter() -> None:
    copies = _Copies()

    def scatter(stock: Stock, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) > 1:
            copies.check(wrapper.device_ids)
        return stock(wrapper, *args, **kwargs)

    install_on_import(DATA_PARALLEL_CALLS, {"DataParallel.scatter": scatter})


@functools.cache
def _avoid_nccl() -> None:
    """Where torch has NCCL, DataParallel uses it, and so the same broken path between the GPUs."""
    handlers: dict[str, Handler] = {
        "broadcast_coalesced": _copy_to_each,
        "is_available": lambda stock, tensors: False,
    }
    install_on_import(DATA_PARALLEL_COPIES, handlers)


def _copy_to_each(
    stock: object, tensors: Sequence[Tensor], devices: Sequence[Any], buffer_size: int = 0
) -> list[list[Tensor]]:
    return [[tensor.detach().cuda(device) for tensor in tensors] for device in devices]
