"""The strategy for `lightning.Fabric`."""

from anyreduce_lightning._fabric_strategy import FabricStrategy
from anyreduce_lightning._packages import LIGHTNING_FABRIC
from anyreduce_lightning._registration import register

__all__ = ["AnyReduceStrategy"]

with LIGHTNING_FABRIC.adapting():
    from lightning.fabric.strategies.ddp import DDPStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = LIGHTNING_FABRIC

    register(AnyReduceStrategy)
