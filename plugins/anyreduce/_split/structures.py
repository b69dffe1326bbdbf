"""Takes a model's inputs and outputs apart, and puts them together. torch's pytrees lack many."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributions import Distribution


def members_of(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by index, key or name. Other objects give None."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if dataclasses.is_dataclass(type(value)):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace | Distribution) else None


def with_members(value: Any, members: Mapping[Any, Any]) -> Any:
    """Return a shallow copy of `value` that holds these members."""
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(members.values()))
    changed = copy.copy(value)
    for key, member in members.items():
        if isinstance(value, list | MutableMapping):
            changed[key] = member
        else:
            object.__setattr__(changed, key, member)  # It may be frozen.
    return changed


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with its tensors changed. A container in which none changes is not copied."""
    if isinstance(value, Tensor):
        return change(value)
    members = members_of(value) or {}
    changed = {key: map_tensors(change, member) for key, member in members.items()}
    is_same = all(changed[key] is member for key, member in members.items())
    return value if is_same else with_members(value, changed)


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for member in (members_of(value) or {}).values() for each in tensors_in(member)]


def moved(value: Any, device: object) -> Any:
    """Return `value` with its GPU tensors on `device`. One that it holds twice is moved once."""
    copies: dict[Tensor, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_cuda and tensor not in copies:
            copies[tensor] = tensor.to(device)  # type: ignore[call-overload]
        return copies.get(tensor, tensor)

    return map_tensors(move, value)
