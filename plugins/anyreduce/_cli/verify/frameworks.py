"""The ways of training that `anyreduce test` knows. Each module has a `train(device, ranks)`."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Framework:
    name: str
    module: str  # By name, since the core imports no adapter.
    packages: tuple[str, ...]  # Any one will do.
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Read on import.


# Ray then listens on loopback alone, and reports nothing.
_OFFLINE_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
FRAMEWORKS = {
    each.name: each
    for each in (
        Framework("pytorch", "anyreduce._cli.verify.pytorch", ("torch",)),
        Framework("lightning", "anyreduce_lightning._verify", ("lightning", "pytorch_lightning")),
        Framework("rllib", "anyreduce_rllib._verify", ("ray",), _OFFLINE_RAY),
    )
}
