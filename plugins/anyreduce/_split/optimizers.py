"""Finds the optimizers of a model's parameters, and what each parameter needs under them."""

import gc
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from anyreduce._split.layers import bytes_of
from anyreduce._split.sharing import Need


class _Entry(NamedTuple):
    optimizer: Optimizer
    group: dict[str, Any]


class Optimizers:
    """All of this process's. A model is not told of them, and one may never have stepped."""

    def __init__(self) -> None:
        found = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        # Wrappers, such as Lightning's, have no state of their own.
        self._entries = {
            parameter: _Entry(optimizer, group)
            for optimizer in found
            for group in vars(optimizer).get("param_groups", ())
            for parameter in group["params"]
        }

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        entry = self._entries.get(parameter)
        state = entry.optimizer.state.get(parameter, {}) if entry else {}
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}

    def need_of(self, tensor: Tensor, *, guess: bool) -> Need:
        """Return a tensor's need. With `guess`, an optimizer that is not known counts as Adam."""
        size, entry = bytes_of([tensor]), self._entries.get(tensor)
        state = bytes_of(each for each in self.state_of(tensor).values() if each.is_cuda)
        if not (tensor.requires_grad or state) or not (entry or guess):
            return Need(size)
        kind, group = (type(entry.optimizer), entry.group) if entry else (Optimizer, {})
        is_batched = not group.get("fused") and group.get("foreach") is not False
        if kind is SGD:
            copies, scratch = 1 if group["momentum"] else 0, 0
        elif kind in (Adam, AdamW) or guess:
            copies = 2 + bool(group.get("amsgrad"))
            # It has one group's square roots at a time.
            is_sure = entry and len(entry.optimizer.param_groups) == 1
            scratch = size if is_batched and (guess or is_sure) else 0
        else:
            copies = scratch = 0
        return Need(size, size, state or copies * size, scratch)

    def held_on(self, card: torch.device, tensors: Iterable[Tensor]) -> int:
        """Return the bytes that these tensors, their gradients and their state have there now."""
        return bytes_of(
            each
            for tensor in tensors
            for each in (tensor, tensor.grad, *self.state_of(tensor).values())
            if each is not None and each.device == card
        )

    def move_state(self, parameter: Tensor, card: torch.device) -> None:
        """Call this before the parameter itself moves. A count of steps on the host stays there."""
        for key, value in self.state_of(parameter).items():
            if value.device == parameter.device and (value.is_cuda or value.dim()):
                self._entries[parameter].optimizer.state[parameter][key] = value.to(card)
