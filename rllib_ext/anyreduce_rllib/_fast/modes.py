"""Switches an RLModule between training and evaluation, as newer Rays do twice in each step."""

import functools
from typing import Any

from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from torch import nn

from anyreduce._adapter import Stock
from anyreduce_rllib._fast.paths import ACTIVE, require_alike


def train(stock: Stock, module: Any, mode: bool = True) -> Any:
    inherited = super(TorchRLModule, module).train  # A user's class may have another base.
    paths = ACTIVE.get()
    is_known = type(mode) is bool and getattr(inherited, "__func__", None) is stock
    if not (paths and is_known and paths.allows("modes", [None], _prove)):
        return inherited(mode)
    module.training = mode
    _set_children(module, mode)
    return module


def _set_children(module: Any, mode: bool) -> None:
    """Most of stock's time goes on nn.Module's `__setattr__`, and on its generators."""
    for child in module._modules.values():
        if child is None:
            continue
        if _is_plain(child.__class__) and "train" not in (own := vars(child)):
            own["training"] = mode
            _set_children(child, mode)
        else:
            child.train(mode)


@functools.cache
def _is_plain(kind: type) -> bool:
    names = "train", "training", "children", "named_children", "__setattr__"
    return all(getattr(kind, name, None) is getattr(nn.Module, name, None) for name in names)


def _prove() -> None:
    ours, stock = (nn.Sequential(nn.Sequential(nn.Dropout()), nn.Tanh()) for _ in range(2))
    _set_children(ours, False)
    stock.train(False)
    modes = [[each.training for each in module.modules()][1:] for module in (ours, stock)]
    require_alike(lambda: modes[0], lambda: modes[1])
