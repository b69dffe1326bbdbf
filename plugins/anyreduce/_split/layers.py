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
_MOST_BYTES_OF_A_BLOCK = 1 / 8  # A larger block is opened, but cut only if memory is short.


@dataclasses.dataclass(eq=False)
class Layer:
    """A module with weights or buffers. If its children are layers too, only its own count."""

    name: str
    reference: weakref.ref[nn.Module]  # Or `del model` would free no memory.
    is_whole: bool
    is_item: bool  # Of a list or a Sequential.
    card: torch.device | None = None
    leader: "Layer | None" = None  # It has that one's card, since their weights are tied.
    # These are wishes, which give way if memory is short.
    companion: "Layer | None" = None  # The first of its block, or the layer that it is a copy of.
    is_wanted_first: bool = False  # On the first card, to save bytes on the link.

    def head(self, *, with_companions: bool) -> "Layer":
        """Return the layer that decides its card."""
        above = self.leader or (self.companion if with_companions else None)
        return above.head(with_companions=with_companions) if above else self

    def tensors(self) -> list[Tensor]:
        module = self.reference()
        return [] if module is None else list(tensors_of(module, recurse=self.is_whole))


@dataclasses.dataclass(frozen=True)
class Branch:
    """A module whose forward() we stand in for: a layer, or a module that holds layers."""

    path: list[str]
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
    total = bytes_of(whole)
    # Transformers and Diffusers name the classes of their blocks.
    named = {n for each in model.modules() for n in getattr(each, "_no_split_modules", None) or ()}
    branches: list[Branch] = []
    seen: set[nn.Module] = set()

    def is_opened(module: nn.Module, is_block: bool) -> bool:
        if isinstance(module, _NEVER_OPENED) or parametrize.is_parametrized(module):
            return False
        if not any(map(_has_tensors, module.children())):
            return False
        if module is model or isinstance(module, nn.ModuleList | nn.ModuleDict):
            return True
        tensors = list(tensors_of(module))
        if is_block:
            return bytes_of(tensors) > _MOST_BYTES_OF_A_BLOCK * total
        is_large = bytes_of(tensors) > _MOST_BYTES * total
        has_many = len(tensors) > _MOST_TENSORS * len(whole)
        return is_large or has_many or isinstance(module, nn.Sequential)

    def visit(name: str, module: nn.Module, siblings: Sequence[nn.Module]) -> list[Layer]:
        seen.add(module)
        repeats = sum(_are_alike(module, each) for each in siblings)
        is_block = module is not model and (repeats >= _REPEATS or type(module).__name__ in named)
        is_whole = not is_opened(module, is_block)
        own = Layer(name or type(module).__name__, weakref.ref(module), is_whole, bool(siblings))
        layers = [own] if is_whole or own.tensors() else []
        items = list(filter(_has_tensors, module.children())) if not is_whole else []
        for key, child in module.named_children():
            if child in items and child not in seen:
                beside = items if isinstance(module, _CONTAINERS) else ()
                layers += visit(f"{name}.{key}".lstrip("."), child, beside)
        for layer in layers[1:] if is_block else ():
            layer.companion = layers[0]
        has_successor = bool(siblings) and module is not siblings[-1]
        branches.append(
            Branch(name.split("."), module, own if own in layers else None, layers, has_successor)
        )
        return layers

    _bind(visit("", model, ()))
    _pair_twins(branches)
    visit = None  # type: ignore[assignment]  # It refers to itself, and to the model.
    return branches


def share_out_tensors(layers: Sequence[Layer]) -> dict[Layer, list[Tensor]]:
    """Return each layer's tensors. One that several hold belongs to the first."""
    owners: dict[Tensor, Layer] = {}
    return {
        layer: [each for each in layer.tensors() if owners.setdefault(each, layer) is layer]
        for layer in layers
    }


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())


def _pair_twins(branches: Sequence[Branch]) -> None:
    """Keep the layers of a teacher, or of an average of weights, beside their originals."""
    by_form: dict[object, list[Branch]] = {}
    for branch in branches:
        shapes = (each.shape for each in branch.module.parameters())
        by_form.setdefault((type(branch.module), len(branch.layers), *shapes), []).append(branch)
    for first, second in (each for each in by_form.values() if len(each) == 2):
        fork = next((a for a, b in zip(first.path, second.path, strict=False) if a != b), "0")
        pairs = zip(first.module.parameters(), second.module.parameters(), strict=True)
        # The items of a list may begin equal without being copies, as biases and norms do.
        for one, other in [pair for pair in pairs if pair[0].dim() > 1 and not fork.isdigit()][:1]:
            is_equal = one.device == other.device and not one.is_meta and one.equal(other)
            if is_equal or one.requires_grad != other.requires_grad:
                for layer, original in zip(second.layers, first.layers, strict=True):
                    layer.companion = original


def _bind(layers: Sequence[Layer]) -> None:
    """Mark the layers whose card does not follow from their place in the order."""
    owned = share_out_tensors(layers)
    owners = {tensor: layer for layer, tensors in owned.items() for tensor in tensors}
    for layer in layers:
        tensors = layer.tensors()
        if 2 * bytes_of(owned[layer]) < bytes_of(tensors):
            owner = owners[max(tensors, key=Tensor.numel)]
            layer.leader = None if owner is layer else owner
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
