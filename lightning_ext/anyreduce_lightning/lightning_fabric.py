"""The strategies for `lightning_fabric.Fabric`."""

from anyreduce_lightning._install import adapt
from anyreduce_lightning._packages import STANDALONE_FABRIC
from anyreduce_lightning._strategies.fabric import FabricStrategy
from anyreduce_lightning._strategies.sharded import Fsdp, ModelParallel

__all__ = ["AnyReduceFSDPStrategy", "AnyReduceModelParallelStrategy", "AnyReduceStrategy"]

with STANDALONE_FABRIC.adapting():
    from lightning_fabric.strategies.ddp import DDPStrategy
    from lightning_fabric.strategies.fsdp import FSDPStrategy
    from lightning_fabric.strategies.model_parallel import ModelParallelStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

    class AnyReduceFSDPStrategy(Fsdp, FSDPStrategy):
        """FSDPStrategy over whichever backend works here."""

    class AnyReduceModelParallelStrategy(ModelParallel, ModelParallelStrategy):
        """ModelParallelStrategy over whichever backend works here."""

    adapt(
        STANDALONE_FABRIC, AnyReduceStrategy, AnyReduceFSDPStrategy, AnyReduceModelParallelStrategy
    )
