"""The strategy for `pytorch_lightning.Trainer`."""

from anyreduce_lightning._packages import STANDALONE_PYTORCH
from anyreduce_lightning._registration import register
from anyreduce_lightning._trainer_strategy import TrainerStrategy

__all__ = ["AnyReduceStrategy"]

with STANDALONE_PYTORCH.adapting():
    from pytorch_lightning.strategies import DDPStrategy

    class AnyReduceStrategy(TrainerStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = STANDALONE_PYTORCH

    register(AnyReduceStrategy)
