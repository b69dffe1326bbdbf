"""The strategies for `lightning_fabric.Fabric`."""

from anyreduce_lightning._install import adapt
from anyreduce_lightning._packages import STANDALONE_FABRIC
from anyreduce_lightning._strategies.fabric import FabricStrategy
from anyreduce_lightning._strategies.sharded import Fsdp, ModelParallel
from anyreduce_lightning._strategies.split import FabricSplit

__all__ = [
    "AnyReduceFSDPStrategy",
    "AnyReduceModelParallelStrategy",
    "AnyReduceSplitStrategy",
    "AnyReduceStrategy",
]

with STANDALONE_FABRIC.adapting():
    from lightning_fabric.strategies.ddp import DDPStrategy
    from lightning_fabric.strategies.fsdp import FSDPStrategy
    from lightning_fabric.strategies.model_parallel import ModelParallelStrategy
    from lightning_fabric.strategies.single_device import SingleDeviceStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

    class AnyReduceFSDPStrategy(Fsdp, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

    class AnyReduceModelParallelStrategy(ModelParallel, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

    class AnyReduceSplitStrategy(FabricSplit, SingleDeviceStrategy):
        """One model over all the devices, in one process. See anyreduce.split()."""

    adapt(
        STANDALONE_FABRIC,
        AnyReduceStrategy,
        AnyReduceFSDPStrategy,
        AnyReduceModelParallelStrategy,
        AnyReduceSplitStrategy,
    )
