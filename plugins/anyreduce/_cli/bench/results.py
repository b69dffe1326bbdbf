"""What bench found. Its JSON is these fields, so later releases may only add to them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from anyreduce._backends.registry import BACKENDS

FORMAT = 1


@dataclass(frozen=True)
class Timing:
    seconds: float
    wrong_values: int = 0


@dataclass(frozen=True)
class AllReduce:
    bytes: int
    seconds: float
    bus_bytes_per_second: float
    wrong_values: int


@dataclass(frozen=True)
class Model:
    name: str
    parameters: int
    batch: int  # Of all ranks together.
    seconds_on_one_device: float
    seconds_without_communication: float | None = None  # Of all ranks, each on its share.


@dataclass(frozen=True)
class Setting:
    backend: str
    reduction: str
    is_auto: bool = False
    failure: str | None = None
    all_reduces: Sequence[AllReduce] = ()
    steps: dict[str, Timing] = field(default_factory=dict)  # By the model's name.
    step_without_overlap: Timing | None = None  # Of the largest model, where DDP can overlap.

    @property
    def name(self) -> str:
        return f"{self.backend}, {self.reduction}" if has_reductions(self.backend) else self.backend

    @property
    def wrong_values(self) -> int:
        steps = filter(None, [*self.steps.values(), self.step_without_overlap])
        in_steps = sum(step.wrong_values for step in steps)
        return in_steps + sum(each.wrong_values for each in self.all_reduces)


@dataclass(frozen=True)
class SplitSteps:
    """Training steps of a model of the large one's size, under split()."""

    seconds_on_the_fastest_gpu: float
    steps: dict[str, Timing]  # By the number of chunks.
    direct_copies_failure: str | None = None

    @property
    def wrong_values(self) -> int:
        return sum(step.wrong_values for step in self.steps.values())


@dataclass(frozen=True)
class Results:
    devices: Sequence[str]
    gpu_names: Sequence[str | None]
    models: Sequence[Model]  # The largest is last.
    settings: Sequence[Setting]
    split: SplitSteps | None = None  # With a CUDA GPU for each rank.

    @property
    def wrong_values(self) -> int:
        return sum(each.wrong_values for each in [*self.settings, self.split] if each)

    @property
    def sound(self) -> list[Setting]:
        """The settings that gave right answers."""
        return [each for each in self.settings if not (each.failure or each.wrong_values)]


def has_reductions(backend: str) -> bool:
    return len(BACKENDS[backend].reductions) > 1


def with_bandwidth(nbytes: int, timing: Timing, ranks: int) -> AllReduce:
    """Add the bus bandwidth, as nccl-tests defines it, so that any numbers of ranks compare."""
    bandwidth = nbytes / timing.seconds * 2 * (ranks - 1) / ranks
    return AllReduce(nbytes, timing.seconds, bandwidth, timing.wrong_values)
