"""The strategy for `lightning.Trainer`."""

from anyreduce_lightning._packages import LIGHTNING_PYTORCH
from anyreduce_lightning._registration import register
from anyreduce_lightning._trainer_strategy import TrainerStrategy

__all__ = ["AnyReduceStrategy"]

with LIGHTNING_PYTORCH.adapting():
    from lightning.pytorch.strategies import DDPStrategy

    class AnyReduceStrategy(TrainerStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = LIGHTNING_PYTORCH

    register(AnyReduceStrategy)
