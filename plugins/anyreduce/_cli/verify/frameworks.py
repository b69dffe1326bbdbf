"""The ways of training that `anyreduce test` knows."""

from typing import NamedTuple


class Framework(NamedTuple):
    module: str  # It has a `train(device, ranks)`. By name, since the core imports no adapter.
    packages: tuple[str, ...]  # Any one will do.


FRAMEWORKS = {
    "pytorch": Framework("anyreduce._cli.verify.pytorch", ("torch",)),
    "lightning": Framework("anyreduce_lightning._verify", ("lightning", "pytorch_lightning")),
    "rllib": Framework("anyreduce_rllib._verify", ("ray",)),
}
