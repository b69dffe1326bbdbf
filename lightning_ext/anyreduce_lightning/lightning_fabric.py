"""The strategies for `lightning_fabric.Fabric`."""

from anyreduce_lightning._fabric_strategy import FabricStrategy
from anyreduce_lightning._packages import STANDALONE_FABRIC
from anyreduce_lightning._registration import register
from anyreduce_lightning._sharding import Fsdp, ModelParallel

__all__ = ["AnyReduceFSDPStrategy", "AnyReduceModelParallelStrategy", "AnyReduceStrategy"]

with STANDALONE_FABRIC.adapting():
    from lightning_fabric.strategies.ddp import DDPStrategy
    from lightning_fabric.strategies.fsdp import FSDPStrategy
    from lightning_fabric.strategies.model_parallel import ModelParallelStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = STANDALONE_FABRIC

    class AnyReduceFSDPStrategy(Fsdp, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

        _package = STANDALONE_FABRIC

    class AnyReduceModelParallelStrategy(ModelParallel, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

        _package = STANDALONE_FABRIC

    register(AnyReduceStrategy, AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy)
