"""The private parts of Ray Train's own process-group setup that we reuse or replace."""

import sys
from collections.abc import Callable

from ray.train.torch import config, prepare_model
from torch import nn

from anyreduce._adapter import replace, require_attributes

_PREPARING = sys.modules[prepare_model.__module__]  # That of Ray Train's first version, or second.

require_attributes(config, "_set_torch_distributed_env_vars")
require_attributes(_PREPARING, "DistributedDataParallel")


def set_launcher_variables() -> None:
    """Set RANK, LOCAL_RANK and so on, by which libraries tell that they need start no ranks."""
    config._set_torch_distributed_env_vars()


def prepare_models_with(wrap: Callable[..., nn.Module]) -> None:
    replace(_PREPARING, "DistributedDataParallel", wrap)
