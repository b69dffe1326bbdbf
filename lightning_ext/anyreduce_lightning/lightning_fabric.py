"""The strategy for `lightning_fabric.Fabric`."""

from anyreduce_lightning._fabric_strategy import FabricStrategy
from anyreduce_lightning._packages import STANDALONE_FABRIC
from anyreduce_lightning._registration import register

__all__ = ["AnyReduceStrategy"]

with STANDALONE_FABRIC.adapting():
    from lightning_fabric.strategies.ddp import DDPStrategy

    class AnyReduceStrategy(FabricStrategy, DDPStrategy):  # type: ignore[misc]
        """DDP over whichever backend works here. On one device, a plain single-device run."""

        _package = STANDALONE_FABRIC

    register(AnyReduceStrategy)
