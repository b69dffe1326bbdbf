"""The strategies for `lightning.Trainer`."""

from anyreduce_lightning._install import adapt
from anyreduce_lightning._packages import LIGHTNING_PYTORCH
from anyreduce_lightning._strategies.sharded import Fsdp, ModelParallel
from anyreduce_lightning._strategies.sigterm import SigtermHandling
from anyreduce_lightning._strategies.split import TrainerSplit
from anyreduce_lightning._strategies.trainer import TrainerStrategy

__all__ = [
    "AnyReduceFSDPStrategy",
    "AnyReduceModelParallelStrategy",
    "AnyReduceSplitStrategy",
    "AnyReduceStrategy",
]

with LIGHTNING_PYTORCH.adapting():
    from lightning.pytorch.strategies import (
        DDPStrategy,
        FSDPStrategy,
        ModelParallelStrategy,
        SingleDeviceStrategy,
    )

    class AnyReduceStrategy(TrainerStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

    class AnyReduceFSDPStrategy(Fsdp, SigtermHandling, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

    class AnyReduceModelParallelStrategy(ModelParallel, SigtermHandling, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

    class AnyReduceSplitStrategy(TrainerSplit, SingleDeviceStrategy):
        """One model over all the devices, in one process. See anyreduce.split()."""

    adapt(
        LIGHTNING_PYTORCH,
        AnyReduceStrategy,
        AnyReduceFSDPStrategy,
        AnyReduceModelParallelStrategy,
        AnyReduceSplitStrategy,
    )
