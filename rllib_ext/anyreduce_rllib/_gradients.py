"""RLlib's gradient dict: averaged over the learners, and checked for NaN in one go."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from torch import Tensor
from torch.optim import Optimizer

from anyreduce._backends.base import Collectives
from anyreduce._flat import average_gradients
from anyreduce._messages import log

Gradients = dict[Any, Any]  # From parameter to gradient, or to None.


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def average(collectives: Collectives, parameters: list[Tensor], gradients: Gradients) -> Gradients:
    """Also sets `.grad`, which is what steps wherever RLlib leaves a gradient out of the dict."""
    own = [gradients.get(parameter, parameter.grad) for parameter in parameters]
    means = dict(zip(parameters, average_gradients(collectives, parameters, own), strict=True))
    for parameter, mean in means.items():
        parameter.grad = mean
    return {parameter: mean for parameter, mean in means.items() if mean is not None}


@contextlib.contextmanager
def screened(
    config: AlgorithmConfig, optimizers: Sequence[Optimizer], gradients: Gradients
) -> Iterator[Gradients]:
    """Around apply_gradients(), with the gradients to give it.

    Stock waits for the GPU twice for each tensor, to see whether it is finite. Under
    torch_skip_nan_gradients it never looks, and steps on NaN.
    """
    skip_nan = config.torch_skip_nan_gradients
    if _all_finite(parameters_of(optimizers), gradients):
        config.torch_skip_nan_gradients = True
    elif skip_nan:
        log.warning("Skipping an optimizer's step, since it has gradients that are not finite.")
        spoilt = [each for each in optimizers if not _all_finite(parameters_of([each]), gradients)]
        for parameter in (skipped := set(parameters_of(spoilt))):
            parameter.grad = None
        gradients = {key: value for key, value in gradients.items() if key not in skipped}
    try:
        yield gradients
    finally:
        config.torch_skip_nan_gradients = skip_nan


def _all_finite(parameters: Iterable[Tensor], gradients: Gradients) -> bool:
    found = (gradients.get(parameter, parameter.grad) for parameter in parameters)
    dense = [
        each.coalesce().values() if each.is_sparse else each for each in found if each is not None
    ]
    checks = [each.isfinite().all().to(dense[0].device) for each in dense]
    return not checks or bool(torch.stack(checks).all())
