"""Remembers the copies that one call has made on other cards, so that a tensor crosses once."""

import collections
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anyreduce._split.pipeline import Pipeline


class Version(NamedTuple):
    recorded: int  # By torch.
    through_data: int  # Writes to `.data`, which torch does not count.


class _Copy(NamedTuple):
    tensor: Tensor
    versions: tuple[Version, Version]  # The original's and its own, when they were equal.


class Copies:
    """A copy is freed with its original, and is made anew once either has been written to."""

    def __init__(self, pipeline: Pipeline | None, earlier: "Copies | None" = None) -> None:
        """With `earlier`, share its copies that are no part of a graph."""
        self._pipeline = pipeline
        self._constant: Any = earlier._constant if earlier else WeakIdKeyDictionary()
        self._differentiable: Any = WeakIdKeyDictionary()
        self._data_writes: Any = WeakIdKeyDictionary()
        self._writes = collections.Counter[torch.device]()

    def on(self, card: torch.device, tensor: Tensor) -> Tensor:
        has_graph = tensor.requires_grad and torch.is_grad_enabled()
        known = (self._differentiable if has_graph else self._constant).setdefault(tensor, {})
        found: _Copy | None = known.get(card)
        if not found or found.versions != (self.version(tensor), self.version(found.tensor)):
            # In inference mode, the copy would have no version to show a write.
            with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
                copy = self.transfer(tensor, card)
            found = known[card] = _Copy(copy, (self.version(tensor), self.version(copy)))
        return found.tensor

    def transfer(self, tensor: Tensor, card: torch.device) -> Tensor:
        if self._pipeline and tensor.is_cuda and tensor.layout is torch.strided:
            return self._pipeline.transfer(tensor, card)
        return tensor.to(card)

    def note_write(self, card: torch.device) -> None:
        """Say that any tensor on this card may have changed."""
        self._writes[card] += 1

    def write_back(self, original: Tensor, copy: Tensor, lent_at: Version) -> None:
        """Give the original what has been written to its copy, and in the same way."""
        if copy._version != lent_at.recorded:
            original.copy_(self.transfer(copy, original.device))
        elif self.version(copy) != lent_at:
            original.data.copy_(self.transfer(copy.detach(), original.device))
            self._counter_of(original)[0] += 1

    def note_alias(self, tensor: Tensor, data: Tensor) -> None:
        self._data_writes[data] = self._counter_of(tensor)

    def note_write_to(self, tensor: Tensor) -> None:
        self.note_write(tensor.device)
        if _base_of(tensor) in self._data_writes:
            self._counter_of(tensor)[0] += 1

    def version(self, tensor: Tensor) -> Version:
        recorded = self._writes[tensor.device] if tensor.is_inference() else tensor._version
        return Version(recorded, self._data_writes.get(_base_of(tensor), [0])[0])

    def _counter_of(self, tensor: Tensor) -> list[int]:
        """Return the count of writes through `.data`, which a tensor shares with its aliases."""
        return self._data_writes.setdefault(_base_of(tensor), [0])  # type: ignore[no-any-return]


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
