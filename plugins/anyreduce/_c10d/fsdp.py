"""Warns when FSDP starts with a whole model as its only unit, which saves little memory."""

import functools
from typing import Any

import torch.distributed as dist
from torch import nn

from anyreduce._log import log
from anyreduce._patch import Stock
from anyreduce._table import Handler, install_on_import
from anyreduce._torch.table import FSDP_START


@functools.cache
def watch_fsdp() -> None:
    """Only as its first forward pass begins does FSDP know which unit is the outermost."""
    handlers: dict[str, Handler] = {
        "_share_state_and_init_handle_attrs": _start_fsdp1,
        "FSDPState._init_shared_state": _start_fsdp2,
    }
    install_on_import(FSDP_START, handlers)


def _start_fsdp1(stock: Stock, state: Any, root: nn.Module) -> None:
    stock(state, root)
    saves = state.sharding_strategy.name != "NO_SHARD" or state.cpu_offload.offload_params
    if saves and len(state._all_fsdp_states) == 1:
        model = getattr(root, "module", root)  # The older, composable form has no wrapper.
        _warn(model, "Give auto_wrap_policy the class of the model's layers")


def _start_fsdp2(stock: Stock, state: Any) -> None:
    stock(state)
    shards = type(state).__name__ == "FSDPState"  # replicate() has a subclass.
    if shards and len(state._state_ctx.all_states) == 1:
        _warn(state._modules[0], "Call fully_shard() on each layer, and then on the model")


def _warn(model: nn.Module, fix: str) -> None:
    if dist.get_rank() == 0 and next(model.children(), None) is not None:
        _warn_once(type(model).__name__.removeprefix("FSDP"), fix)


@functools.cache  # Layers that are sharded without their model all come here.
def _warn_once(name: str, fix: str) -> None:
    log.warning(
        "anyreduce: FSDP gathers all of %s on each GPU at once, since no layer inside it was named "
        "or matched. If that is the whole model, FSDP saves little memory. %s. In Accelerate, set "
        "fsdp_transformer_layer_cls_to_wrap.",
        name,
        fix,
    )
