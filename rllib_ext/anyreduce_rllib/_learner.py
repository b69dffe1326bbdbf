"""What is mixed into the user's Learner class: its device, and keeping learners one model."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor, nn
from typing_extensions import override

from anyreduce import Group, OptionError, Plan
from anyreduce._flat import average_gradients, broadcast_all
from anyreduce._group import collectives_of
from anyreduce._placement import require_on_device
from anyreduce._replica import synchronize_state
from anyreduce._startup import open_alone, open_together
from anyreduce_rllib._devices import place_learner
from anyreduce_rllib._meeting import invitation_of_this_learner
from anyreduce_rllib._settings import Settings
from anyreduce_rllib._upstream import LearnerHooks


@functools.cache
def with_anyreduce(learner_class: type) -> type:
    """`learner_class` with ours in front, so that its own overrides see averaged gradients."""
    if not (isinstance(learner_class, type) and issubclass(learner_class, TorchLearner)):
        raise OptionError(f"learner_class={learner_class!r} must be a subclass of TorchLearner.")
    if issubclass(learner_class, AnyReduceLearner):
        return learner_class
    return type(learner_class.__name__, (AnyReduceLearner, learner_class), {})


def plan_of_learner(learner: object) -> Plan:
    assert isinstance(learner, AnyReduceLearner)
    return learner._anyreduce_group.plan


class AnyReduceLearner(LearnerHooks):
    """Averages RLlib's gradient dict, and wraps nothing in DDP.

    Learners have parameters that DDP never sees, such as SAC's alpha, and their models are too
    small to gain from its overlap.
    """

    _averaged = False

    @override
    def build(self) -> None:
        if not hasattr(self, "_anyreduce_group"):
            self._anyreduce_group = self._open_group()
        super().build()
        self._require_on_device()

    @override
    def add_module(self, **kwargs: Any) -> Any:
        with self._as_if_not_distributed():
            spec = super().add_module(**kwargs)
        self._require_on_device()
        self._share_modules(only=kwargs["module_id"])
        return spec

    @override
    def register_optimizer(self, **kwargs: Any) -> None:
        super().register_optimizer(**kwargs)
        if self._anyreduce_group.world_size > 1:
            kwargs["optimizer"].register_step_pre_hook(self._average_if_skipped)

    @override
    def postprocess_gradients(self, gradients_dict: dict[Any, Any]) -> Any:
        if self._anyreduce_group.world_size > 1:
            gradients_dict = {**gradients_dict, **self._average(self._trained(), gradients_dict)}
            self._averaged = True
            buffers = (module.buffers() for _, module in self._torch_modules())
            broadcast_all(collectives_of(self._anyreduce_group), list(itertools.chain(*buffers)))
        return super().postprocess_gradients(gradients_dict)

    @override
    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        super().apply_gradients(gradients_dict)
        self._averaged = False

    @override
    def _begin_update(self) -> None:
        self._averaged = False

    @override
    def _share_modules(self, only: str | None = None) -> None:
        if self._anyreduce_group.world_size == 1:
            return
        for module_id, module in self._torch_modules():
            if only in (None, module_id):
                synchronize_state(module, collectives_of(self._anyreduce_group))
                # RLlib calls this on what it takes to be a DDP wrapper.
                vars(module)["no_sync"] = contextlib.nullcontext

    def _open_group(self) -> Group:
        options = Settings.of(self.config).options
        place = functools.partial(place_learner, self.config)
        if self.config.num_learners > 1:
            return open_together(options, place, invitation_of_this_learner())
        return open_alone(options, place())

    def _torch_modules(self) -> Iterator[tuple[str, nn.Module]]:
        # Sorted, since RLlib's order comes from a set and differs between processes.
        for module_id in sorted(self.module.keys()):
            if isinstance(module := self.module[module_id], nn.Module):
                yield module_id, module

    def _require_on_device(self) -> None:
        for module_id, module in self._torch_modules():
            fix = "Create it in the module's setup(), and leave moving it to the Learner."
            require_on_device(module, self._anyreduce_group.device, f"RLModule {module_id!r}", fix)

    def _trained(self) -> list[Tensor]:
        return _parameters_of(self._optimizers_in_order())

    def _average(
        self, parameters: list[Tensor], gradients: dict[Tensor, Tensor | None]
    ) -> dict[Tensor, Tensor]:
        own = [gradients.get(parameter) for parameter in parameters]
        means = average_gradients(collectives_of(self._anyreduce_group), parameters, own)
        pairs = zip(parameters, means, strict=True)
        return {parameter: mean for parameter, mean in pairs if mean is not None}

    def _average_if_skipped(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """A custom update may step without postprocess_gradients(), and rely on DDP to average."""
        if not self._averaged:
            parameters = _parameters_of([optimizer])
            gradients = {parameter: parameter.grad for parameter in parameters}
            for parameter, mean in self._average(parameters, gradients).items():
                parameter.grad = mean


def _parameters_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))
