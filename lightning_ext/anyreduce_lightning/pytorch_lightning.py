"""The strategies for `pytorch_lightning.Trainer`."""

from anyreduce_lightning._packages import STANDALONE_PYTORCH
from anyreduce_lightning._registration import register
from anyreduce_lightning._sharding import Fsdp, ModelParallel
from anyreduce_lightning._sigterm import SigtermHandling
from anyreduce_lightning._trainer_strategy import TrainerStrategy

__all__ = ["AnyReduceFSDPStrategy", "AnyReduceModelParallelStrategy", "AnyReduceStrategy"]

with STANDALONE_PYTORCH.adapting():
    from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy

    class AnyReduceStrategy(TrainerStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = STANDALONE_PYTORCH

    class AnyReduceFSDPStrategy(Fsdp, SigtermHandling, FSDPStrategy):  # type: ignore[misc]
        """FSDPStrategy over whichever backend works here."""

        _package = STANDALONE_PYTORCH

    class AnyReduceModelParallelStrategy(ModelParallel, SigtermHandling, ModelParallelStrategy):  # type: ignore[misc]
        """ModelParallelStrategy over whichever backend works here."""

        _package = STANDALONE_PYTORCH

    register(AnyReduceStrategy, AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy)
