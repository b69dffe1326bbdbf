"""Lists a Learner's RLModules and optimizers, checks each module, and saves its settings."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from ray.rllib.core.learner.learner import Learner
from torch import Tensor, nn
from torch.optim import Optimizer

from anyreduce import Group, OptionError
from anyreduce._adapter import (
    announce,
    refuse_sync_batch_norm,
    require_on_device,
    uses_torch_distributed,
)

Gradients = dict[Any, Any]  # From parameter to gradient, or to None.
# For each attribute, its value in each tensor or layer.
Attributes = dict[str, dict[str, Any]]


def torch_modules(learner: Any) -> Iterator[tuple[str, nn.Module]]:
    # Sorted, since RLlib's order comes from a set and differs between processes.
    for module_id in sorted(learner.module.keys()):
        if isinstance(module := learner.module[module_id], nn.Module):
            yield module_id, module


def optimizers_in_order(learner: Learner) -> dict[str, Any]:
    return {name: learner._named_optimizers[name] for name in sorted(learner._named_optimizers)}


def name_of(learner: Learner, optimizer: Optimizer) -> str:
    named = optimizers_in_order(learner).items()  # One may be registered under several names.
    return next((name for name, each in named if each is optimizer), "")


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def require_trainable(learner: Any, group: Group) -> None:
    for module_id, module in torch_modules(learner):
        owner = f"RLModule {module_id!r}"
        fix = "Create it in the module's setup(), and leave moving it to the Learner."
        require_on_device(module, group.device, owner, fix)
        for name, layer in _layers_in_plain_containers(module):
            fix = "Keep layers in an nn.ModuleList or nn.ModuleDict: torch cannot see into others."
            require_on_device(layer, group.device, f"{name} of {owner}", fix)
        if group.world_size == 1:
            continue
        if not uses_torch_distributed(group.plan):
            refuse_sync_batch_norm(module)
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
                raise OptionError(
                    f"{name} of {owner} has sparse gradients, which several learners cannot "
                    "average.\nGive it sparse=False, or use one learner."
                )


def _layers_in_plain_containers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in module.named_modules():
        for attribute, value in vars(layer).items():
            if attribute != "_modules" and isinstance(value, Mapping | list | tuple):
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    if isinstance(item, nn.Module):
                        yield f"{path}.{attribute}[{key!r}]".lstrip("."), item


class Modes:
    """Saves what was changed in a Learner's RLModules after they were built, beside their weights.

    That is which parameters are frozen, the tensors' dtypes, and the layers' plain settings, such
    as `training` or a dropout rate. A state_dict has none of these.
    """

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._as_built: dict[str, Attributes] = {}

    def on_build(self, only: str | None = None) -> None:
        for module_id, module in torch_modules(self._learner):
            if only in (None, module_id):
                self._as_built[module_id] = _read(module)

    def save(self) -> dict[str, Attributes]:
        """Save only changes. The rest follows the code and the config that open the state."""
        changes = {
            module_id: _changes(self._as_built[module_id], _read(module))
            for module_id, module in torch_modules(self._learner)
            if module_id in self._as_built
        }
        return {module_id: each for module_id, each in changes.items() if each}

    def load(self, saved: Mapping[str, Attributes]) -> None:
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


def _read(module: nn.Module) -> Attributes:
    settings: Attributes = {}
    for name, part in _parts(module).items():
        own = vars(part)
        if isinstance(part, torch.Tensor):
            own = {"requires_grad": part.requires_grad, "dtype": str(part.dtype)}
        for attribute, value in own.items():
            if type(value) in (bool, int, float, str) and not attribute.startswith("_"):
                settings.setdefault(attribute, {})[name] = value
    return settings


def _changes(before: Attributes, after: Attributes) -> Attributes:
    changes: Attributes = {}
    for attribute in before.keys() & after.keys():
        for name in before[attribute].keys() & after[attribute].keys():
            if before[attribute][name] != after[attribute][name]:
                changes.setdefault(attribute, {})[name] = after[attribute][name]
    return changes


def _write(module: nn.Module, settings: Attributes) -> None:
    parts = _parts(module)
    for attribute, values in settings.items():
        for name, value in values.items():
            if attribute == "dtype" and isinstance(tensor := parts[name], torch.Tensor):
                tensor.grad = None
                tensor.data = tensor.data.to(getattr(torch, value.removeprefix("torch.")))
            else:
                setattr(parts[name], attribute, value)
