"""What we need to know of torch's operators, to run one whose operands are on several cards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

PRODUCTS = frozenset(
    {"linear", "bilinear", "addmm", "mm", "matmul", "__matmul__", "__rmatmul__", "einsum"}
    | {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
)
CONVERSIONS = frozenset({"to", "cuda", "type_as"})
_USE_WEIGHTS = PRODUCTS | {"embedding", "embedding_bag", "multi_head_attention_forward"}
_UPDATE_STATISTICS = frozenset({"batch_norm", "instance_norm"})
# They accept tensors on several cards, and would do something else with copies.
_TAKE_ANY = CONVERSIONS | {"backward", "grad", "__set__", "view_as", "reshape_as", "expand_as"}
_ASSIGNMENTS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__imod__"}
    | {"__ifloordiv__", "__ipow__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"}
)


def operands_of(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    found = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) in (tuple, list):
            found += operands_of(each, {})  # type: ignore[arg-type]
    return found


def map_operands(change: Callable[[Tensor], Any], value: Any, *, in_lists: bool = True) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is tuple or (in_lists and type(value) is list):
        return type(value)(map_operands(change, each, in_lists=in_lists) for each in value)
    return value


def weight_among(operands: Sequence[Tensor], dimensions: int = 2) -> Tensor | None:
    """Return the first that is a parameter, or a view of one, with at least these dimensions."""
    for each in operands:
        is_weight = isinstance(each, nn.Parameter) or isinstance(each._base, nn.Parameter)
        if is_weight and each.dim() >= dimensions:
            return each
    return None


def written_by(name: str, operands: Sequence[Tensor], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return the operand that the operator changes in place, if any."""
    if kwargs.get("out") is not None:
        return operands_of([kwargs["out"]], {})[0]
    is_in_place = name in _ASSIGNMENTS or (name[-1:] == "_" and name[-2:] != "__")
    return operands[0] if operands and (is_in_place or kwargs.get("inplace")) else None


def card_for(
    name: str, operands: Sequence[Tensor], kwargs: Mapping[str, Any], latest: torch.device
) -> torch.device | None:
    """Return the card for an operator, or None if it takes its operands where they are."""
    if name in _TAKE_ANY or name.startswith("_foreach_"):
        return None
    chosen = written_by(name, operands, kwargs)
    if name in _UPDATE_STATISTICS:
        chosen = operands[1]
    elif name == "__getitem__":  # The result may be a view, which is then written to.
        chosen = operands[0]
    elif chosen is None and name in _USE_WEIGHTS:
        chosen = weight_among(operands)
    if chosen is not None:
        return chosen.device if chosen.is_cuda else None  # torch has its own answer for the host.
    on_cards = [each for each in operands if each.is_cuda]
    if any(each.device == latest for each in on_cards):
        return latest
    return max(on_cards, key=Tensor.numel).device
