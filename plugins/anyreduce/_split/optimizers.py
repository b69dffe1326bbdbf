"""Finds the optimizers of a model's parameters, and what each parameter needs under them."""

import collections
import gc
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from anyreduce._split.layers import bytes_of
from anyreduce._split.sharing import Need
from anyreduce._split.structures import map_tensors, tensors_in


class _Entry(NamedTuple):
    optimizer: Optimizer
    group: dict[str, Any]


class Optimizers:
    """All of this process's. A model is not told of them, and one may never have stepped."""

    def __init__(self) -> None:
        self._entries: dict[Tensor, list[_Entry]] = collections.defaultdict(list)
        for optimizer in (each for each in gc.get_objects() if issubclass(type(each), Optimizer)):
            for group in vars(optimizer).get("param_groups", ()):  # A wrapper may have none.
                for parameter in group["params"]:
                    self._entries[parameter].append(_Entry(optimizer, group))

    def need_of(self, tensor: Tensor, *, guess: bool, is_reached: bool = False) -> Need:
        """Return what a parameter or a buffer needs.

        Args:
            guess: Count all that may be trained, and an optimizer that is not known as Adam.
            is_reached: Whether a backward pass that has begun will give it a gradient.
        """
        size, entries = bytes_of([tensor]), self._entries[tensor]
        state = bytes_of(each for each in self._state_of(tensor) if each.is_cuda)
        has_gradient = tensor.grad is not None and not tensor.grad.is_sparse
        if not (tensor.requires_grad and (guess or has_gradient or (entries and is_reached))):
            return Need(size, state=state)
        optimizer, group = entries[0] if entries else (None, {})
        copies = scratch = 0
        if type(optimizer) is SGD:
            copies = 1 if group["momentum"] else 0
        elif type(optimizer) in (Adam, AdamW) or guess:
            copies = 3 if group.get("amsgrad") else 2
            is_batched = not group.get("fused") and group.get("foreach") is not False
            # It has one group's square roots at a time.
            is_sure = optimizer and len(optimizer.param_groups) == 1
            scratch = size if is_batched and (guess or is_sure) else 0
        return Need(size, size, state or copies * size, scratch)

    def held_on(self, card: torch.device, tensors: Iterable[Tensor]) -> int:
        """Return the bytes that these tensors, their gradients and their state have there now."""
        return bytes_of(
            each
            for tensor in tensors
            for each in (tensor, tensor.grad, *self._state_of(tensor))
            if each is not None and each.device == card and not each.is_sparse
        )

    def move_state(self, parameter: Tensor, card: torch.device) -> None:
        """Call this before the parameter itself moves. A count of steps on the host stays there."""

        def move(value: Tensor) -> Tensor:
            is_beside = value.device == parameter.device and (value.is_cuda or value.dim())
            return value.to(card) if is_beside else value

        for optimizer, _ in self._entries[parameter]:
            if parameter in optimizer.state:
                optimizer.state[parameter] = map_tensors(move, optimizer.state[parameter])

    def _state_of(self, parameter: Tensor) -> set[Tensor]:
        states = [optimizer.state.get(parameter) for optimizer, _ in self._entries[parameter]]
        return set(tensors_in(states))
