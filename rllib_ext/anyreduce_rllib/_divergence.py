"""Checks that learners are still one model, from two numbers for each parameter."""

from collections.abc import Mapping

import torch
from torch import Tensor

from anyreduce import CollectiveError, Group
from anyreduce._adapter import backend_of, broadcast_all

# Of a parameter's norm. Unlike GPUs round the same step differently, by far less than this.
_TOLERANCE = 1e-5


@torch.no_grad()
def require_one_model(group: Group, parameters: Mapping[str, Tensor]) -> None:
    if not parameters:
        return
    own = torch.stack([_fingerprint(parameter) for parameter in parameters.values()])
    everyone = group.all_gather(own).cpu().nan_to_num()
    differences = (everyone - everyone[0]).abs().amax(dim=2)
    for learner, position in (differences > _TOLERANCE * everyone[0, :, 1]).nonzero().tolist():
        raise CollectiveError(
            f"The learners are no longer one model: {list(parameters)[position]} differs between "
            f"learner 0 and learner {learner}.\nChange parameters only through optimizers given "
            "to register_optimizer(), or else in the same way on every learner."
        )
    if differences.any():  # Rounding would add up over a long run.
        broadcast_all(backend_of(group), list(parameters.values()))


def _fingerprint(parameter: Tensor) -> Tensor:
    total = parameter.sum(dtype=torch.float64)
    return torch.stack([total, torch.linalg.vector_norm(parameter, dtype=torch.float64)])
