"""doctor's raw observations of a machine. Users keep these as JSON: see document.py."""

import dataclasses
from typing import Annotated

import msgspec

from anyreduce._intercept.enabling import State

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


@dataclasses.dataclass(frozen=True)
class System:
    os: str
    release: str
    architecture: str
    python: str
    wsl: int | None = None
    container: str | None = None
    jetson: str | None = None
    dev_shm_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class DriverGpu:
    id: str
    name: str
    uuid: str | None = None


@dataclasses.dataclass(frozen=True)
class Driver:
    vendor: str  # "NVIDIA" or "AMD".
    version: str | None = None
    gpus: tuple[DriverGpu, ...] = ()
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Device:
    """A GPU as torch sees it."""

    device: Annotated[str, msgspec.Meta(pattern=r"^(cuda|xpu|mps):[0-9]{1,9}\Z")]
    physical_gpu: str  # Going by the mask alone.
    name: str | None = None
    uuid: str | None = None
    error: str | None = None  # Of a small computation on it.


@dataclasses.dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    rocm: str | None
    built_with: tuple[str, ...]
    devices: tuple[Device, ...] = ()
    cuda_error: str | None = None  # Why a build for GPUs finds none.


@dataclasses.dataclass(frozen=True)
class Trial:
    backend: str
    failure: str | None
    settings: tuple[str, ...] = ()  # Added for this trial, as NAME=value.


@dataclasses.dataclass(frozen=True)
class Card:
    """What limits training on a CUDA or ROCm GPU that works. What is not known is None."""

    device: str
    memory_bytes: _Count
    speed: _Fraction | None = None  # Of a float32 matrix product, over the fastest GPU's.
    copy_bytes_per_second: _Count | None = None  # To and from pinned memory, one way at a time.
    copy_engines: int | None = None
    pcie_generation: int | None = None  # The highest that both the card and its slot have.
    pcie_lanes: int | None = None  # In use.
    driver_model: str | None = None  # On Windows: WDDM, TCC or MCDM.


@dataclasses.dataclass(frozen=True)
class DirectCopies:
    failure: str | None


@dataclasses.dataclass(frozen=True)
class Findings:
    anyreduce: str
    system: System
    variables: dict[str, str]
    driver: Driver | None
    torch: Torch | None
    torch_error: str | None = None
    trials: tuple[Trial, ...] = ()
    enabled: State | None = None  # By `anyreduce enable`.
    cards: tuple[Card, ...] = ()
    cards_error: str | None = None  # Why they could not be measured.
    direct_copies: DirectCopies | None = None  # Between GPUs, if there are several.
