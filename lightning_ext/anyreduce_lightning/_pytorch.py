"""The strategies for `lightning.Trainer`."""

from anyreduce_lightning._packages import LIGHTNING_PYTORCH
from anyreduce_lightning._registration import register
from anyreduce_lightning._sharding import Fsdp, ModelParallel
from anyreduce_lightning._sigterm import SigtermHandling
from anyreduce_lightning._trainer_strategy import TrainerStrategy

__all__ = ["AnyReduceFSDPStrategy", "AnyReduceModelParallelStrategy", "AnyReduceStrategy"]

with LIGHTNING_PYTORCH.adapting():
    from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

    class AnyReduceStrategy(TrainerStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = LIGHTNING_PYTORCH

    class AnyReduceFSDPStrategy(Fsdp, SigtermHandling, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

        _package = LIGHTNING_PYTORCH

    class AnyReduceModelParallelStrategy(ModelParallel, SigtermHandling, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

        _package = LIGHTNING_PYTORCH

    register(AnyReduceStrategy, AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy)
