"""The optimizers' step, with gradients that are not finite treated as RLlib documents.

Stock waits for the GPU twice for each tensor, to see whether it is finite. Under
torch_skip_nan_gradients it steps on NaN, and otherwise it turns infinity into the largest float.

Stored checkpoints of a Learner name this module and SteppingLearner.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from anyreduce._adapter import count, log
from anyreduce_rllib._fused import fused
from anyreduce_rllib._gradients import Gradients
from anyreduce_rllib._non_finite import zero_non_finite
from anyreduce_rllib._upstream import step


class SteppingLearner(step.StepHooks):
    """Checks and applies gradients. It comes after the user's class, to see what that passes up.

    Several learners have averaged their gradients by then, and so all decide alike.
    """

    # Each optimizer's count of steps, on the device: reading it for each minibatch would be a wait.
    _anyreduce_zeroed: Mapping[str, Tensor] = {}

    @override
    def apply_gradients(self, gradients_dict: Gradients) -> None:
        step.make_missing_schedulers(self)
        step.assign_gradients(self, gradients_dict)
        if step.has_grad_scalers(self):  # They look for overflows themselves.
            with step.only_modules_with_gradients(self):
                super().apply_gradients(gradients_dict)
            return
        optimizers = step.optimizers_to_step(self)
        flags = {name: zero_non_finite(optimizer) for name, optimizer in optimizers.items()}
        non_finite = {name: flag for name, flag in flags.items() if flag is not None}
        if self.config.torch_skip_nan_gradients:
            for name in _read_nonzero(non_finite):
                log.warning("Skipping a step of %s, whose gradients are not finite.", name)
                del optimizers[name]
        else:
            so_far = self._anyreduce_zeroed
            totals = {name: so_far.get(name, 0) + non_finite[name] for name in non_finite}
            self._anyreduce_zeroed = {**so_far, **totals}
        with fused(optimizers.values()):
            for optimizer in optimizers.values():
                optimizer.step()

    @override
    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        zeroed, self._anyreduce_zeroed = self._anyreduce_zeroed, {}
        for name, steps in _read_nonzero(zeroed).items():
            log.warning(
                "Gradients that were not finite were set to zero in %s of %s. To skip such steps, "
                "use config.framework(torch_skip_nan_gradients=True).",
                count(steps, "step"),
                name,
            )
        super().after_gradient_based_update(timesteps=timesteps)


def _read_nonzero(scalars: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the values that are not zero, with one wait for the GPU."""
    if not (tensors := list(scalars.values())):
        return {}
    values = torch.stack([each.to(tensors[0].device) for each in tensors]).tolist()
    return {name: value for name, value in zip(scalars, values, strict=True) if value}
