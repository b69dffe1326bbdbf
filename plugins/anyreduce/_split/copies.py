"""Remembers the copies that one call has made on other cards, so that a tensor crosses once."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anyreduce._split.pipeline import Pipeline


class _Copy(NamedTuple):
    tensor: Tensor
    versions: tuple[int, int]  # The original's and its own, when they were equal.


class Copies:
    """A copy is freed with its original, and is made anew once either has been written to."""

    def __init__(self, pipeline: Pipeline | None, earlier: "Copies | None" = None) -> None:
        """With `earlier`, share its copies that are no part of a graph."""
        self._pipeline = pipeline
        self._constant: Any = earlier._constant if earlier else WeakIdKeyDictionary()
        self._differentiable: Any = WeakIdKeyDictionary()
        self._writes = collections.Counter[torch.device]()

    def on(self, card: torch.device, tensor: Tensor) -> Tensor:
        has_graph = tensor.requires_grad and torch.is_grad_enabled()
        known = (self._differentiable if has_graph else self._constant).setdefault(tensor, {})
        found: _Copy | None = known.get(card)
        if not found or found.versions != (self._version(tensor), found.tensor._version):
            # In inference mode, the copy would have no version to show a write.
            with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
                copy = self.transfer(tensor, card)
            found = known[card] = _Copy(copy, (self._version(tensor), copy._version))
        return found.tensor

    def transfer(self, tensor: Tensor, card: torch.device) -> Tensor:
        if self._pipeline and tensor.is_cuda and tensor.layout is torch.strided:
            return self._pipeline.transfer(tensor, card)
        return tensor.to(card)

    def note_write(self, card: torch.device) -> None:
        """Say that any tensor on this card may have changed."""
        self._writes[card] += 1

    def _version(self, tensor: Tensor) -> int:
        return self._writes[tensor.device] if tensor.is_inference() else tensor._version
