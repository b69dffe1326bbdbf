"""Measures a real training step: the order of the layers, their activations and their work.

A rehearsal would run the model's code twice, and one on fake tensors fails where code reads values.
"""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from anyreduce._split.layers import Layer, bytes_of
from anyreduce._split.operators import PRODUCTS, weight_among
from anyreduce._split.sharing import Need
from anyreduce._torch.autograd import after_backward, is_in_backward, is_whole_pass, positions

_MOST_VIEWS = 4  # A smaller part of a storage is not worth offloading the whole for.


class _Storage(NamedTuple):
    reference: StorageWeakRef
    size: int


@dataclasses.dataclass(eq=False)
class _Saved:
    """A tensor that autograd has saved for the backward pass."""

    tensor: Tensor  # Or its whole storage, on the host.
    version: int
    device: torch.device
    layer: Layer | None
    entry: int
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
    storage: _Storage | None = None  # None for a weight.
    size: int = 0
    geometry: tuple[Any, ...] = ()  # Within that storage. Attention's kernels need its strides.
    is_used: bool = False


class Measurement:
    """Lasts from a forward pass to the end of the next backward pass.

    Attributes:
        needs: By layer, in the order in which they first ran. None is code on the first card.
    """

    def __init__(
        self,
        limits: Mapping[torch.device, float],
        on_overflow: Callable[[int], None],
        on_backward: Callable[["Measurement"], None],
        on_end: Callable[["Measurement"], None],
    ) -> None:
        """
        Args:
            limits: Once torch has allocated this much on a card, activations go to the host.
            on_overflow: Told how many bytes of one forward pass have gone there.
            on_backward: Called as a backward pass begins.
            on_end: Called after each backward pass.
        """
        self.needs: dict[Layer | None, Need] = collections.defaultdict(Need)
        self.autocast: torch.dtype | None = None
        self._limits, self._on_overflow, self._on_end = limits, on_overflow, on_end
        self._on_backward = on_backward
        self._offloaded = weakref.WeakValueDictionary[object, Tensor]()
        self._layer: Layer | None = None
        self._saved = weakref.WeakSet[_Saved]()
        self._entry = self._on_host = 0
        self._entries_used: set[int] = set()
        self._is_tallied, self._is_whole_pass = False, False
        self._position = next(positions)

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def note_entry(self) -> None:
        """A call from outside the model begins. It may get a backward pass of its own."""
        self._entry, self._on_host, self._is_tallied = self._entry + 1, 0, False

    def note_layer(self, layer: Layer) -> None:
        self._layer = layer
        self.needs[layer] += Need()

    def note_operator(self, name: str, operands: Sequence[Tensor], result: object) -> None:
        if not isinstance(result, Tensor) or result._is_view() or result.is_nested:
            return
        work = result.numel()
        if name in PRODUCTS and work and (weight := weight_among(operands)) is not None:
            features = result.size(1 if name.startswith("conv") else -1) if result.dim() else 1
            work = 2 * weight.numel() * work // features
            if torch.is_autocast_enabled():
                self.autocast = result.dtype
        self.needs[self._owner(result)] += Need(work=work)

    def note_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Unless there is a loss among these, one is computed from them on the first card."""
        if outputs and all(each.dim() for each in outputs):
            size = max(each.numel() * max(each.element_size(), 4) for each in outputs)
            self.needs[None] += Need(largest=size, outputs=size)

    def can_move_layers(self) -> bool:
        """Whether the pass that has ended was the last to need the weights where they are."""
        # What is left of a graph that has been through a pass is a branch that no loss needs.
        is_waiting = (each.is_used or each.entry not in self._entries_used for each in self._saved)
        return self._is_whole_pass and not any(is_waiting)

    def _owner(self, tensor: Tensor) -> Layer | None:
        return self._layer if self._layer and self._layer.card == tensor.device else None

    def _pack(self, tensor: Tensor) -> _Saved:
        card, kept = tensor.device, tensor.detach()
        saved = _Saved(kept, kept._version, card, self._owner(tensor), self._entry)
        is_plain = (
            type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        )
        if card in self._limits and is_plain and weight_among([tensor], dimensions=0) is None:
            # A weak reference tells storages apart even after one's address has been used again.
            storage, saved.size = tensor.untyped_storage(), bytes_of([tensor])
            saved.storage = _Storage(StorageWeakRef(storage), storage.nbytes())
            is_full = torch.cuda.memory_allocated(card) > self._limits[card]
            if is_full and storage.nbytes() <= _MOST_VIEWS * saved.size and not tensor.is_conj():
                self._offload(saved, storage.nbytes())
        self._saved.add(saved)
        return saved

    def _offload(self, saved: _Saved, nbytes: int) -> None:
        tensor, key = saved.tensor, (saved.storage, saved.version, saved.tensor.dtype)
        if (on_host := self._offloaded.get(key)) is None:
            self._on_host += nbytes
            self._on_overflow(self._on_host)
            whole = tensor.as_strided([nbytes // tensor.element_size()], [1], 0)
            on_host = self._offloaded[key] = whole.cpu()
        saved.geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        saved.tensor, saved.version = on_host, on_host._version

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor._version != saved.version:  # With hooks, torch leaves this check out.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(saved.tensor.shape)} is at version "
                f"{saved.tensor._version}; expected version {saved.version} instead."
            )
        if is_in_backward():
            self._tally()
            saved.is_used, self._is_whole_pass = True, is_whole_pass()
            self._entries_used.add(saved.entry)
            after_backward(self._position, lambda: self._on_end(self))
        tensor = saved.tensor.to(saved.device)
        return tensor.as_strided(*saved.geometry) if saved.geometry else tensor

    def _tally(self) -> None:
        """Count what is saved as a backward pass begins."""
        if self._is_tallied:
            return
        self._is_tallied = True
        views: dict[_Storage, list[_Saved]] = collections.defaultdict(list)
        for saved in list(self._saved):
            if saved.storage:
                views[saved.storage].append(saved)
        sizes: dict[Layer | None, list[int]] = collections.defaultdict(list)
        for storage, alike in views.items():
            # A batch may be a slice of a whole dataset.
            size = min(storage.size, sum(each.size for each in alike))
            sizes[min(alike, key=lambda each: each.number).layer].append(size)
        for layer, found in sizes.items():
            more = max(sum(found) - self.needs[layer].activations, 0)
            self.needs[layer] += Need(activations=more, largest=max(found))
        self._on_backward(self)
