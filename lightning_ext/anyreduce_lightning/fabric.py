"""The strategies for `lightning.Fabric`."""

from anyreduce_lightning._install import adapt
from anyreduce_lightning._packages import LIGHTNING_FABRIC
from anyreduce_lightning._strategies.fabric import FabricStrategy
from anyreduce_lightning._strategies.sharded import Fsdp, ModelParallel
from anyreduce_lightning._strategies.split import FabricSplit

__all__ = [
    "AnyReduceFSDPStrategy",
    "AnyReduceModelParallelStrategy",
    "AnyReduceSplitStrategy",
    "AnyReduceStrategy",
]

with LIGHTNING_FABRIC.adapting():
    from lightning.fabric.strategies.ddp import DDPStrategy
    from lightning.fabric.strategies.fsdp import FSDPStrategy
    from lightning.fabric.strategies.model_parallel import ModelParallelStrategy
    from lightning.fabric.strategies.single_device import SingleDeviceStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

    class AnyReduceFSDPStrategy(Fsdp, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

    class AnyReduceModelParallelStrategy(ModelParallel, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

    class AnyReduceSplitStrategy(FabricSplit, SingleDeviceStrategy):
        """One model over all the devices, in one process. See anyreduce.split()."""

    adapt(
        LIGHTNING_FABRIC,
        AnyReduceStrategy,
        AnyReduceFSDPStrategy,
        AnyReduceModelParallelStrategy,
        AnyReduceSplitStrategy,
    )
