"""Finds a model's layers: the modules that are each kept whole, on one card."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
# Their code reads their children's weights itself, or is not Python.
_NEVER_OPENED = nn.MultiheadAttention, torch.jit.ScriptModule
# A module is opened if it has more than these parts of the model's bytes, or of its tensors.
_MOST_BYTES, _MOST_TENSORS = 1 / 16, 1 / 8
# So many alike in a row are a network's blocks. Few bytes pass between those, and more within one.
_REPEATS = 4


@dataclasses.dataclass(eq=False)
class Layer:
    """A module with weights or buffers. If its children are layers too, only its own count."""

    name: str
    reference: weakref.ref[nn.Module]  # Or `del model` would free no memory.
    is_whole: bool
    is_item: bool  # Of a list or a Sequential.
    card: torch.device | None = None
    leader: "Layer | None" = None  # It has the same card as that one: their weights are tied, say.
    is_wanted_first: bool = False  # On the first card, to save bytes on the link.

    def tensors(self) -> list[Tensor]:
        module = self.reference()
        return [] if module is None else list(tensors_of(module, recurse=self.is_whole))


@dataclasses.dataclass(frozen=True)
class Branch:
    """A module whose forward() we stand in for: a layer, or a module that holds layers."""

    module: nn.Module
    own: Layer | None
    layers: Sequence[Layer]
    has_successor: bool  # In a list of its parent's.


def tensors_of(module: nn.Module, *, recurse: bool = True) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


def find_branches(model: nn.Module) -> list[Branch]:
    """Return the branches. The last is the model, which has all layers in order of definition."""
    whole = list(tensors_of(model))
    most_bytes, most_tensors = _MOST_BYTES * bytes_of(whole), _MOST_TENSORS * len(whole)
    # Transformers and Diffusers name the classes that must stay whole.
    named = {n for each in model.modules() for n in getattr(each, "_no_split_modules", None) or ()}
    branches: list[Branch] = []
    seen: set[nn.Module] = set()

    def is_opened(module: nn.Module, repeats: int) -> bool:
        if isinstance(module, _NEVER_OPENED) or parametrize.is_parametrized(module):
            return False
        if not any(map(_has_tensors, module.children())):
            return False
        if module is model or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return True
        if repeats >= _REPEATS or type(module).__name__ in named:
            return False
        tensors = list(tensors_of(module))
        is_large = bytes_of(tensors) > most_bytes or len(tensors) > most_tensors
        return is_large or isinstance(module, nn.Sequential)

    def visit(name: str, module: nn.Module, siblings: Sequence[nn.Module]) -> list[Layer]:
        seen.add(module)
        is_whole = not is_opened(module, sum(_are_alike(module, each) for each in siblings))
        own = Layer(name or type(module).__name__, weakref.ref(module), is_whole, bool(siblings))
        layers = [own] if is_whole or own.tensors() else []
        items = list(filter(_has_tensors, module.children())) if not is_whole else []
        for key, child in module.named_children():
            if child in items and child not in seen:
                beside = items if isinstance(module, _CONTAINERS) else ()
                layers += visit(f"{name}.{key}".lstrip("."), child, beside)
        has_successor = bool(siblings) and module is not siblings[-1]
        branches.append(Branch(module, own if own in layers else None, layers, has_successor))
        return layers

    _bind(visit("", model, ()), _find_twins(branches))
    visit = None  # type: ignore[assignment]  # It refers to itself, and to the model.
    return branches


def share_out_tensors(layers: Sequence[Layer]) -> dict[Layer, list[Tensor]]:
    """Return each layer's tensors. One that several hold belongs to the first."""
    owners: dict[Tensor, Layer] = {}
    return {
        layer: [each for each in layer.tensors() if owners.setdefault(each, layer) is layer]
        for layer in layers
    }


def _find_twins(branches: Sequence[Branch]) -> dict[Layer, Layer]:
    """Map the layers of a teacher, or of an average of weights, to their originals."""
    by_form: dict[object, list[Branch]] = {}
    for branch in branches:
        shapes = (each.shape for each in branch.module.parameters())
        if len(branch.layers) > 1 or not any(each.is_item for each in branch.layers):
            by_form.setdefault((type(branch.module), len(branch.layers), *shapes), []).append(
                branch
            )
    twins: dict[Layer, Layer] = {}
    for first, second in (each for each in by_form.values() if len(each) == 2):
        pairs = list(zip(first.module.parameters(), second.module.parameters(), strict=True))
        # Biases and norms begin equal without being copies.
        for one, other in [pair for pair in pairs if pair[0].dim() > 1][:1]:
            is_equal = one.device == other.device and not one.is_meta and one.equal(other)
            if is_equal or one.requires_grad != other.requires_grad:
                twins |= dict(zip(second.layers, first.layers, strict=True))
    return twins


def _bind(layers: Sequence[Layer], twins: dict[Layer, Layer]) -> None:
    """Mark the layers whose card does not follow from their place in the order."""
    owned = share_out_tensors(layers)
    owners = {tensor: layer for layer, tensors in owned.items() for tensor in tensors}
    for layer in layers:
        tensors = layer.tensors()
        is_tied = 2 * bytes_of(owned[layer]) < bytes_of(tensors)
        leader = owners[max(tensors, key=Tensor.numel)] if is_tied else twins.get(layer, layer)
        layer.leader = None if leader is layer else leader.leader or leader
        # A table of positions, say. Such a module is often defined last, and runs first.
        is_table = not any(isinstance(each, nn.Parameter) for each in tensors)
        layer.is_wanted_first = is_table and not layer.is_item
    # Outputs return to the first card, and a language model's are far wider than its last input.
    for last in [each for each in layers if not each.is_wanted_first][-1:]:
        if isinstance(head := last.reference(), nn.Linear):
            last.is_wanted_first = head.out_features > 2 * head.in_features


def _has_tensors(module: nn.Module) -> bool:
    return next(tensors_of(module), None) is not None


def _are_alike(one: nn.Module, other: nn.Module) -> bool:
    return type(one) is type(other) and bytes_of(tensors_of(one)) == bytes_of(tensors_of(other))
