"""SteppingLearner, which clips gradients, treats those that are not finite, and steps.

Stock waits for the GPU twice for each tensor, to see whether it is finite. Under
torch_skip_nan_gradients it steps on NaN, and otherwise it turns infinity into the largest float.
"""

import cmath
import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
import tree
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils.metrics import DIFF_NUM_GRAD_UPDATES_VS_SAMPLER_POLICY as OFF_POLICYNESS
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam
from typing_extensions import override

from anyreduce._adapter import count, log, replace
from anyreduce_rllib._fast import ppo_step
from anyreduce_rllib._fast.metrics import log_later
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths, require_alike
from anyreduce_rllib._learner.modules import Gradients, parameters_of
from anyreduce_rllib._learner.schedules import make_missing_schedulers

_INFINITE_NORM = 1e9  # What stock takes a norm that overflowed to be.
_TOY_SETTINGS: dict[str, Any] = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_TOY_SETTINGS |= {"weight_decay": 0, "amsgrad": False, "maximize": False}
# Whoever has set one of these has chosen an implementation of Adam.
_CHOICES = ("fused", "foreach")
_NEEDS_ANOTHER = ("capturable", "differentiable")


class SteppingLearner(TorchLearner):
    """Checks and applies gradients. It comes after the user's class, to see what that passes up.

    Several learners have averaged their gradients by then, and so all decide alike.
    """

    # Each optimizer's count of steps, on the device: reading it for each minibatch would be a wait.
    _anyreduce_zeroed: Mapping[str, Tensor] = {}

    @override
    def apply_gradients(self, gradients_dict: Gradients) -> None:
        optimizers: dict[str, Any] = {
            name: self.get_optimizer(module_id, name)
            for module_id, names in self._module_optimizers.items()
            for name in names
        }
        make_missing_schedulers(self, optimizers)
        for reference, gradient in gradients_dict.items():
            cast(Tensor, self._params[reference]).grad = gradient
        if self._grad_scalers is not None:  # They look for overflows themselves.
            with replace(self, "_module_optimizers", _with_gradients(self, optimizers)):
                super().apply_gradients(gradients_dict)
            return
        flags = {name: _zero_non_finite(optimizer) for name, optimizer in optimizers.items()}
        non_finite = {name: flag for name, flag in flags.items() if flag is not None}
        if self.config.torch_skip_nan_gradients:
            for name in _read_nonzero(non_finite):
                log.warning("Skipping a step of %s, whose gradients are not finite.", name)
                del optimizers[name]
        else:
            so_far = self._anyreduce_zeroed
            totals = {name: so_far.get(name, 0) + non_finite[name] for name in non_finite}
            self._anyreduce_zeroed = {**so_far, **totals}
        with _fused(optimizers.values()):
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

    def _uncompiled_update(self, batch: Any, **options: Any) -> Any:
        if (gradients := ppo_step.compute_gradients(self, batch)) is None:
            return super()._uncompiled_update(batch, **options)
        self._compute_off_policyness(batch)
        self.apply_gradients(self.postprocess_gradients(gradients))
        return {}, {}, {}  # The losses have been logged.

    def _compute_off_policyness(self, batch: Any) -> None:
        """Stock's waits for the GPU, and only the last minibatch's is reported."""
        for module_id, rows in batch.items():
            log = functools.partial(super()._compute_off_policyness, {module_id: {**rows}})
            log_later(self.metrics, ((module_id, OFF_POLICYNESS),), log)

    @staticmethod
    def _get_clip_function() -> Callable[..., Any]:
        return functools.partial(_clip_on_the_device, TorchLearner._get_clip_function())

    @staticmethod
    def _get_global_norm_function() -> Callable[..., Any]:
        return _global_norm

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


def _with_gradients(learner: Any, optimizers: Mapping[str, Optimizer]) -> dict[str, list[str]]:
    """Return each module's optimizers that have gradients. A grad scaler fails on the others."""

    def has_gradients(name: str) -> bool:
        return any(each.grad is not None for each in parameters_of([optimizers[name]]))

    everything = learner._module_optimizers
    return {module_id: [*filter(has_gradients, names)] for module_id, names in everything.items()}


@torch.no_grad()
def _clip_on_the_device(
    stock: Callable[..., Any],
    gradients_dict: Gradients,
    *,
    grad_clip: float | None = None,
    grad_clip_by: str = "value",
) -> Any:
    """Clip as `stock` does, without its wait or its three kernels for each tensor."""
    gradients = [each for each in gradients_dict.values() if each is not None]
    if grad_clip is None or grad_clip_by not in ("norm", "global_norm") or not gradients:
        return stock(gradients_dict, grad_clip=grad_clip, grad_clip_by=grad_clip_by)
    if grad_clip_by == "global_norm":
        total = _global_norm(gradients)
        torch._foreach_mul_(gradients, grad_clip / (total + 1e-6).clamp(min=grad_clip))
        return total
    norms = _norms(gradients)
    torch._foreach_mul_(gradients, torch.where(norms > grad_clip, grad_clip / norms, 1).unbind())
    return None


def _global_norm(gradients_list: Iterable[Tensor | None]) -> Tensor:
    if not (gradients := [each for each in gradients_list if each is not None]):
        return torch.tensor(0.0)
    total: Tensor = torch.linalg.vector_norm(_norms(gradients))
    return total.nan_to_num(posinf=_INFINITE_NORM)


@torch.no_grad()
def _norms(gradients: list[Tensor]) -> Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.stack(torch._foreach_norm(dense)).nan_to_num(posinf=_INFINITE_NORM)


@torch.no_grad()
def _zero_non_finite(optimizer: Optimizer) -> Tensor | None:
    """Zero such gradients, with no wait. Return whether there were any, or None if surely not."""
    parameters: list[Any] = [each for each in parameters_of([optimizer]) if each.grad is not None]
    # On the host, a look costs no wait, and saves the copies.
    if all(each.is_cpu and cmath.isfinite(each.grad.sum().item()) for each in parameters):
        return None
    found, alike = [], collections.defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad).is_sparse:
            parameter.grad = gradient = gradient.coalesce().clone()
            found.append(_clean(gradient.values()))
        elif parameter.is_contiguous():
            alike[gradient.device, gradient.dtype].append(parameter)
        else:  # Such as channels_last, whose layout a flat buffer would lose.
            parameter.grad = gradient = gradient.clone()
            found.append(_clean(gradient))
    for together in alike.values():
        flat = torch.cat([each.grad.reshape(-1) for each in together])
        found.append(_clean(flat))
        parts = flat.split([each.numel() for each in together])
        for parameter, part in zip(together, parts, strict=True):
            parameter.grad = part.view_as(parameter)
    return functools.reduce(lambda a, b: a | b.to(a.device), found)


def _clean(values: Tensor) -> Tensor:
    # Zero times a finite number is zero, and NaN otherwise. This is faster than isfinite().
    found = values.mul(0).sum().isnan()
    values.nan_to_num_(0, posinf=0, neginf=0)
    return found


def _read_nonzero(scalars: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the values that are not zero, with one wait for the GPU."""
    if not (tensors := list(scalars.values())):
        return {}
    values = torch.stack([each.to(tensors[0].device) for each in tensors]).tolist()
    return {name: value for name, value in zip(scalars, values, strict=True) if value}


@contextlib.contextmanager
def _fused(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Step Adam with torch's fused kernel: one launch, where the default has seven for each tensor.

    That holds in the block only, so that checkpoints have the settings of stock.
    """
    groups, paths = [], ACTIVE.get()
    try:
        for optimizer in (each for each in optimizers if type(each) in (Adam, AdamW)):
            for group in filter(_can_fuse, optimizer.param_groups):
                if paths and paths.allows(
                    "fused_adam", [None], functools.partial(_prove_fused, paths)
                ):
                    _move_step_counts(optimizer, group)
                    group["fused"] = True
                    groups.append(group)
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _prove_fused(paths: FastPaths) -> None:
    def stepped(fused: bool | None) -> Tensor:
        """With the function beneath Adam, since the user's global hooks would see an optimizer."""
        weights = torch.linspace(-1, 1, 9, device=paths.device)
        moments = [torch.zeros_like(weights)], [torch.zeros_like(weights)]
        steps = [torch.zeros((), device=paths.device if fused else "cpu")]
        for _ in range(2):
            adam([weights], [weights.cos()], *moments, [], steps, fused=fused, **_TOY_SETTINGS)
        return weights

    require_alike(lambda: stepped(fused=True), lambda: stepped(fused=None))


def _can_fuse(group: dict[str, Any]) -> bool:
    if any(group[name] is not None for name in _CHOICES) or any(map(group.get, _NEEDS_ANOTHER)):
        return False
    # The CPU's kernel assumes, and does not check, that a gradient is laid out as its parameter.
    return all(
        (each.is_cpu or each.is_cuda)
        and each.dtype in (torch.float32, torch.float64)
        and each.is_contiguous()
        and not each.grad.is_sparse
        and each.grad.is_contiguous()
        for each in group["params"]
        if each.grad is not None
    )


def _move_step_counts(optimizer: Optimizer, group: dict[str, Any]) -> None:
    """Put them where the kernel reads them. A restore, or an unfused step, leaves host tensors."""
    for parameter in group["params"]:
        state = optimizer.state.get(parameter)
        if state and state["step"].device != parameter.device:
            state["step"] = state["step"].to(parameter.device)


def _host_tensor(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray | np.generic)
    return torch.tensor(value, device="cpu") if is_array else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
