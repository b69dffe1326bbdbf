"""Computes the values for PPO's advantages with no autograd graph, a minibatch at a time.

Stock keeps the activations of the whole train batch, and then throws them away.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.columns import Columns
from torch import Tensor, nn

from anyreduce._adapter import Stock, replace
from anyreduce_rllib._fast.batches import map_leaves
from anyreduce_rllib._fast.known import hooks_of, is_stock, is_stock_layer
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths, require_alike

# Layers that treat each row by itself, draw no random numbers and keep no statistics.
_ROW_BY_ROW = {nn.Sequential, nn.Flatten, nn.ZeroPad2d, nn.LayerNorm}
_ROW_BY_ROW |= {nn.Linear, nn.Conv2d, nn.LSTM, nn.GRU}
_ROW_BY_ROW |= {nn.Tanh, nn.ReLU, nn.SiLU, nn.ELU, nn.GELU, nn.LeakyReLU, nn.Sigmoid}


def estimate_advantages(stock: Stock, piece: object, *, rl_module: Any, **given: Any) -> Any:
    if (paths := ACTIVE.get()) is None:
        return stock(piece, rl_module=rl_module, **given)
    with contextlib.ExitStack() as undo:
        for module_id in rl_module.keys() & given["batch"].keys():
            module, config = rl_module[module_id], paths.owner.config
            size = config.get_config_for_module(module_id).minibatch_size
            if size and _treats_rows_apart(module):
                compute = functools.partial(_compute, paths, module_id, module.compute_values, size)
                undo.enter_context(replace(module, "compute_values", compute))
        return stock(piece, rl_module=rl_module, **given)


def _treats_rows_apart(module: Any) -> bool:
    if type(module) is not DefaultPPOTorchRLModule or not is_stock(module, "compute_values"):
        return False
    return not any(hooks_of(module)) and all(
        is_stock_layer(layer)
        and (type(layer) in _ROW_BY_ROW or type(layer).__module__.startswith("ray.rllib.core."))
        and not getattr(layer, "dropout", 0)
        for layer in list(module.modules())[1:]
    )


@torch.no_grad()
def _compute(paths: FastPaths, module_id: str, stock: Stock, size: int, batch: Any) -> Any:
    inputs = {name: batch[name] for name in (Columns.OBS, Columns.STATE_IN) if name in batch}
    rewards = batch[Columns.REWARDS]
    # A recurrent model's rows are whole sequences, each with the state that it starts from.
    rows, step = len(rewards), max(size // rewards.shape[1:].numel(), 1)

    def prove() -> None:
        # cuDNN may take TF32 for one size of batch, and not for another.
        few, rtol = _rows(batch, 0, 3), 1e-2 if rewards.is_cuda else 1e-4
        require_alike(
            lambda: _in_chunks(stock, inputs, min(rows, 3), 2), lambda: stock(few), rtol=rtol
        )

    if paths.allows("value_pass", [module_id], prove):
        return _in_chunks(stock, inputs, rows, step)
    return stock(batch)


def _in_chunks(stock: Stock, inputs: Mapping[str, Any], rows: int, step: int) -> Tensor:
    starts = range(0, rows, step)
    return torch.cat([stock(_rows(inputs, start, min(start + step, rows))) for start in starts])


def _rows(batch: Mapping[str, Any], start: int, end: int) -> Any:
    columns = {name: each for name, each in batch.items() if name != Columns.INFOS}
    return map_leaves(lambda each: each[start:end], columns)
