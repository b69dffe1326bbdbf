"""Lightning's four packages. It ships its code twice, each with a Trainer and a Fabric."""

import dataclasses
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from anyreduce._adapter import LIGHTNING, Dependency

SPLIT_NAME = "anyreduce_split"
STRATEGY_NAMES = {
    "anyreduce": "DDP over whichever backend works on this machine",
    "anyreduce_fsdp": "FSDP over whichever backend works on this machine",
    "anyreduce_model_parallel": "FSDP2 and tensor parallelism over whichever backend works",
    SPLIT_NAME: "One model over all the devices, in one process",
}


@dataclasses.dataclass(frozen=True)
class Package:
    name: str
    fabric_name: str  # A Trainer's package is built on this one.
    dependency: Dependency

    @property
    def is_fabric(self) -> bool:
        return self.name == self.fabric_name

    @property
    def fabric(self) -> "Package":
        return dataclasses.replace(self, name=self.fabric_name)

    def module(self, path: str) -> Any:
        return importlib.import_module(f"{self.name}.{path}")

    def adapting(self) -> AbstractContextManager[None]:
        return self.dependency.adapting(extra="lightning")

    def register(self, name: str, make_strategy: Callable[[], object]) -> None:
        strategies = self.module("strategies")
        registry = strategies.STRATEGY_REGISTRY if self.is_fabric else strategies.StrategyRegistry
        registry.register(name, make_strategy, description=STRATEGY_NAMES[name], override=True)


def _standalone(name: str) -> Package:
    dependency = dataclasses.replace(LIGHTNING, package=name, requirement=name.replace("_", "-"))
    return Package(name, "lightning_fabric", dependency)


LIGHTNING_PYTORCH = Package("lightning.pytorch", "lightning.fabric", LIGHTNING)
LIGHTNING_FABRIC = LIGHTNING_PYTORCH.fabric
STANDALONE_PYTORCH = _standalone("pytorch_lightning")
STANDALONE_FABRIC = _standalone("lightning_fabric")
PACKAGES = LIGHTNING_PYTORCH, LIGHTNING_FABRIC, STANDALONE_PYTORCH, STANDALONE_FABRIC


def package_of(instance: object) -> Package:
    """Return the package whose class this is an instance of."""
    modules = (kind.__module__ for kind in type(instance).__mro__)
    return next(each for name in modules for each in PACKAGES if name.startswith(f"{each.name}."))
