"""Averages and clips RLlib's gradient dict."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from anyreduce._adapter import Backend, average_gradients, describe_set

Gradients = dict[Any, Any]  # From parameter to gradient, or to None.
_INFINITE_NORM = 1e9  # What stock takes a norm that overflowed to be.


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def average(
    backend: Backend,
    optimizers: Mapping[str, Optimizer],
    gradients: Gradients,
    weights: Mapping[str, float],
    label: str,
) -> Gradients:
    """Average over the learners. Also set `.grad`, which steps wherever the dict has no entry.

    `weights` has this learner's factor for the gradients of each optimizer, where that is not 1.
    The learners raise unless they have the same `label`.
    """
    parameters = parameters_of(optimizers.values())
    contents = describe_set("gradients of optimizers", list(optimizers)) + label
    own: Gradients = {
        parameter: gradients.get(parameter, parameter.grad) for parameter in parameters
    }
    own |= {
        parameter: own[parameter] * weights[name]
        for name in optimizers.keys() & weights.keys()
        for parameter in parameters_of([optimizers[name]])
        if own[parameter] is not None
    }
    averaged = average_gradients(backend, parameters, list(own.values()), contents)
    means = dict(zip(parameters, averaged, strict=True))
    for parameter, mean in means.items():
        parameter.grad = mean
    return {parameter: mean for parameter, mean in means.items() if mean is not None}


@torch.no_grad()
def clip_on_the_device(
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
        total = global_norm(gradients)
        torch._foreach_mul_(gradients, grad_clip / (total + 1e-6).clamp(min=grad_clip))
        return total
    norms = _norms(gradients)
    torch._foreach_mul_(gradients, torch.where(norms > grad_clip, grad_clip / norms, 1).unbind())
    return None


def global_norm(gradients_list: Iterable[Tensor | None]) -> Tensor:
    if not (gradients := [each for each in gradients_list if each is not None]):
        return torch.tensor(0.0)
    total: Tensor = torch.linalg.vector_norm(_norms(gradients))
    return total.nan_to_num(posinf=_INFINITE_NORM)


@torch.no_grad()
def _norms(gradients: list[Tensor]) -> Tensor:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    return torch.stack(torch._foreach_norm(dense)).nan_to_num(posinf=_INFINITE_NORM)
