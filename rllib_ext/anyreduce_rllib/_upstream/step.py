"""The parts of TorchLearner's optimizer step that need its private names."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from anyreduce._adapter import replace, require_attributes
from anyreduce_rllib._gradients import Gradients, clip_on_the_device, global_norm, parameters_of
from anyreduce_rllib._upstream.metrics import MetricHooks
from anyreduce_rllib._upstream.schedules import renew_schedulers, schedulers

require_attributes(
    TorchLearner,
    "_get_clip_function",
    "_get_global_norm_function",
    "_set_optimizer_state",
    "apply_gradients",
)


class StepHooks(MetricHooks):
    @staticmethod
    def _get_clip_function() -> Callable[..., Any]:
        return functools.partial(clip_on_the_device, TorchLearner._get_clip_function())

    @staticmethod
    def _get_global_norm_function() -> Callable[..., Any]:
        return global_norm

    def _set_optimizer_state(self, state: Any) -> None:
        """Give torch host tensors, and let it place them.

        Stock puts step counts on the GPU, where reading each is a wait. On the CPU it shares the
        memory of `state`, which may be in Ray's object store. Older Rays also make tensors of
        the parameters' numbers, so that the state belongs to no parameter.
        """
        for name, saved in state.items():
            if (
                name not in self._named_optimizers
                and (module_id := saved["module_id"]) in self.module
            ):
                config = self.config.get_config_for_module(module_id)
                self.configure_optimizers_for_module(module_id=module_id, config=config)
            if name in self._named_optimizers:
                tensors = tree.map_structure(_host_tensor, saved["state"]["state"])
                groups = tree.map_structure(_plain, saved["state"]["param_groups"])
                optimizer: Any = self._named_optimizers[name]
                optimizer.load_state_dict(
                    saved["state"] | {"state": tensors, "param_groups": groups}
                )


def has_grad_scalers(learner: TorchLearner) -> bool:
    return learner._grad_scalers is not None


def make_missing_schedulers(learner: TorchLearner) -> None:
    """Where a module has several optimizers, stock would make theirs anew at every step."""
    if learner._lr_scheduler_classes is not None:
        for name in optimizers_to_step(learner):
            if not schedulers(learner, name):
                renew_schedulers(learner, name, wanted=True)


@contextlib.contextmanager
def only_modules_with_gradients(learner: TorchLearner) -> Iterator[None]:
    """Hide the others from stock's step. A grad scaler fails on an optimizer that has none."""
    everything, optimizers = learner._module_optimizers, optimizers_to_step(learner)

    def has_gradients(name: str) -> bool:
        return any(each.grad is not None for each in parameters_of([optimizers[name]]))

    some = {module_id: [*filter(has_gradients, names)] for module_id, names in everything.items()}
    with replace(learner, "_module_optimizers", some):
        yield


def assign_gradients(learner: TorchLearner, gradients: Gradients) -> None:
    for reference, gradient in gradients.items():
        parameter: Any = learner._params[reference]
        parameter.grad = gradient


def optimizers_to_step(learner: TorchLearner) -> dict[str, Any]:
    return {
        name: learner.get_optimizer(module_id, name)
        for module_id, names in learner._module_optimizers.items()
        for name in names
    }


def _host_tensor(value: Any) -> Any:
    return (
        torch.tensor(value, device="cpu") if isinstance(value, np.ndarray | np.generic) else value
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
