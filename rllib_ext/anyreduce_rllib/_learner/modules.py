"""Lists a Learner's RLModules, and checks that each can be trained."""

from collections.abc import Iterator, Mapping
from typing import Any

from ray.rllib.algorithms.ppo.default_ppo_rl_module import DefaultPPORLModule
from torch import nn

from anyreduce import Group, OptionError
from anyreduce._adapter import refuse_sync_batch_norm, require_on_device, uses_torch_distributed


def torch_modules(learner: Any) -> Iterator[tuple[str, nn.Module]]:
    # Sorted, since RLlib's order comes from a set and differs between processes.
    for module_id in sorted(learner.module.keys()):
        if isinstance(module := learner.module[module_id], nn.Module):
            yield module_id, module


def add_recurrent_critics(learner: Any, weights: dict[str, Any]) -> None:
    """Complete the weights for env runners, which compute such a critic's states for training."""
    for module_id in weights:
        module = learner.module[module_id]
        if isinstance(module, DefaultPPORLModule) and module.is_stateful():
            weights[module_id] = module.get_state()


def require_trainable(module_id: str, module: nn.Module, group: Group) -> None:
    owner = f"RLModule {module_id!r}"
    fix = "Create it in the module's setup(), and leave moving it to the Learner."
    require_on_device(module, group.device, owner, fix)
    for name, layer in _layers_in_plain_containers(module):
        fix = "Keep layers in an nn.ModuleList or nn.ModuleDict: torch cannot see into others."
        require_on_device(layer, group.device, f"{name} of {owner}", fix)
    if group.world_size == 1:
        return
    if not uses_torch_distributed(group.plan):
        refuse_sync_batch_norm(module)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise OptionError(
                f"{name} of {owner} has sparse gradients, which several learners cannot average."
                "\nGive it sparse=False, or use one learner."
            )


def _layers_in_plain_containers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in module.named_modules():
        for attribute, value in vars(layer).items():
            if attribute != "_modules" and isinstance(value, Mapping | list | tuple):
                for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                    if isinstance(item, nn.Module):
                        yield f"{path}.{attribute}[{key!r}]".lstrip("."), item
