"""The strategy for a Trainer in a Ray Train worker."""

import importlib.util

from typing_extensions import override

from anyreduce import BackendError, Group
from anyreduce._adapter import RAY
from anyreduce_lightning._strategies.trainer import TrainerStrategy

__all__ = ["AnyReduceStrategy"]

with RAY.adapting(extra="rllib"):
    from ray.train import get_context
    from ray.train.lightning import RayDDPStrategy

# Ray builds on the first of these that is installed. Either import raises if it cannot be adapted.
if importlib.util.find_spec("lightning"):
    from anyreduce_lightning import _pytorch  # noqa: F401
else:
    from anyreduce_lightning import pytorch_lightning  # noqa: F401


class AnyReduceStrategy(TrainerStrategy, RayDDPStrategy):
    """RayDDPStrategy, over the group that `anyreduce_rllib.train.AnyReduceConfig` has opened."""

    @property
    @override
    def _is_single_device(self) -> bool:
        return bool(get_context().get_world_size() == 1)

    @override
    def _open_group(self) -> Group:
        raise BackendError(
            "This Ray Train worker is in no group.\n"
            "Give TorchTrainer torch_config=anyreduce_rllib.train.AnyReduceConfig()."
        )
