"""Saves what was changed in a Learner's RLModules after they were built, beside their weights.

That is which parameters are frozen, the tensors' dtypes, and the layers' plain settings, such as
`training` or a dropout rate. A state_dict has none of these.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyreduce._adapter import announce
from anyreduce_rllib._modules import torch_modules

# For each attribute, its value in each tensor or layer.
Settings = dict[str, dict[str, Any]]


class Modes:
    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._as_built: dict[str, Settings] = {}

    def on_build(self, only: str | None = None) -> None:
        for module_id, module in torch_modules(self._learner):
            if only in (None, module_id):
                self._as_built[module_id] = _read(module)

    def save(self) -> dict[str, Settings]:
        """Save only changes. The rest follows the code and the config that open the state."""
        changes = {
            module_id: _changes(self._as_built[module_id], _read(module))
            for module_id, module in torch_modules(self._learner)
            if module_id in self._as_built
        }
        return {module_id: each for module_id, each in changes.items() if each}

    def load(self, saved: Mapping[str, Settings]) -> None:
        for module_id, module in torch_modules(self._learner):
            if module_id in saved:
                changes = _changes(_read(module), saved[module_id])
                _write(module, changes)
                if changes:
                    announce(
                        f"anyreduce: in RLModule {module_id!r}, set as when its state was saved: "
                        + ", ".join(sorted(changes))
                    )


def _parts(module: nn.Module) -> dict[str, Any]:
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])


def _read(module: nn.Module) -> Settings:
    settings: Settings = {}
    for name, part in _parts(module).items():
        own = vars(part)
        if isinstance(part, torch.Tensor):
            own = {"requires_grad": part.requires_grad, "dtype": str(part.dtype)}
        for attribute, value in own.items():
            if type(value) in (bool, int, float, str) and not attribute.startswith("_"):
                settings.setdefault(attribute, {})[name] = value
    return settings


def _changes(before: Settings, after: Settings) -> Settings:
    changes: Settings = {}
    for attribute in before.keys() & after.keys():
        for name in before[attribute].keys() & after[attribute].keys():
            if before[attribute][name] != after[attribute][name]:
                changes.setdefault(attribute, {})[name] = after[attribute][name]
    return changes


def _write(module: nn.Module, settings: Settings) -> None:
    parts = _parts(module)
    for attribute, values in settings.items():
        for name, value in values.items():
            if attribute == "dtype" and isinstance(tensor := parts[name], torch.Tensor):
                tensor.grad = None
                tensor.data = tensor.data.to(getattr(torch, value.removeprefix("torch.")))
            else:
                setattr(parts[name], attribute, value)
