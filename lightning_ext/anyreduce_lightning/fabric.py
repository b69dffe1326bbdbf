"""The strategies for `lightning.Fabric`."""

from anyreduce_lightning._fabric_strategy import FabricStrategy
from anyreduce_lightning._packages import LIGHTNING_FABRIC
from anyreduce_lightning._registration import register
from anyreduce_lightning._sharding import Fsdp, ModelParallel

__all__ = ["AnyReduceFSDPStrategy", "AnyReduceModelParallelStrategy", "AnyReduceStrategy"]

with LIGHTNING_FABRIC.adapting():
    from lightning.fabric.strategies.ddp import DDPStrategy
    from lightning.fabric.strategies.fsdp import FSDPStrategy
    from lightning.fabric.strategies.model_parallel import ModelParallelStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = LIGHTNING_FABRIC

    class AnyReduceFSDPStrategy(Fsdp, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

        _package = LIGHTNING_FABRIC

    class AnyReduceModelParallelStrategy(ModelParallel, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

        _package = LIGHTNING_FABRIC

    register(AnyReduceStrategy, AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy)
