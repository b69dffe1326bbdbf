"""What `anyreduce test` found. Its JSON is these fields, so later releases may only add to them."""

import dataclasses
from collections.abc import Sequence

import msgspec

from anyreduce._cli.doctor.findings import System
from anyreduce._cli.doctor.text import describe_ranks
from anyreduce._cli.output import fill, to_json

FORMAT = 1
PASS, FAIL, SKIP = "pass", "fail", "skip"
# The checks that need torch alone. That of split() has no ranks.
PYTORCH, COMM_HOOK, FSDP, SPLIT = "pytorch", "comm-hook", "fsdp", "split"


@dataclasses.dataclass(frozen=True)
class Check:
    name: str  # One of those, an adapter's, or "devices" for a problem that rules out any training.
    state: str
    cause: str | None = None  # Of a failure or a skip.
    devices: tuple[str, ...] = ()  # Each rank's.
    backend: str | None = None
    passed_over: tuple[str, ...] = ()
    weight_error: float | None = None  # As a fraction of how far training moved the weights.
    seconds: float = 0.0
    output: tuple[str, ...] = ()  # The last lines, after a failure.
    gpus_opened: tuple[tuple[str, ...], ...] = ()  # For each rank, those that hold its context.


@dataclasses.dataclass(frozen=True)
class Results:
    versions: dict[str, str]
    system: System
    variables: dict[str, str]
    gpu_names: tuple[str, ...]
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        states = {check.state for check in self.checks}
        return PASS in states and FAIL not in states


def dump(results: Results) -> str:
    return to_json({"format": FORMAT, "passed": results.passed, **msgspec.to_builtins(results)})


def render(results: Results) -> str:
    lines = [line for check in results.checks for line in _describe(check)]
    if results.passed:
        where = ", ".join(results.gpu_names) or "the CPU. No GPU is visible, so none was tested"
        summary = fill(f"Passed: the weights match one process's, on {where}.")
    elif any(check.state == FAIL for check in results.checks):
        summary = (
            "Failed. `anyreduce doctor` may say why. For a bug report, attach the output of\n"
            "`anyreduce doctor --json`, and of `anyreduce test --json`, which has tracebacks."
        )
    else:
        summary = "Failed: nothing could be tested."
    return "\n".join([*lines, "", summary])


def describe_devices(name: str, devices: Sequence[str]) -> str:
    return f"one process on {', '.join(devices)}" if name == SPLIT else describe_ranks(devices)


def _describe(check: Check) -> list[str]:
    heading = f"{check.state.upper()}  {check.name}"
    if check.devices:
        heading += f": {describe_devices(check.name, check.devices)}"
    if check.backend not in (None, "none"):
        heading += f", over {check.backend}"
    details = [*(check.cause or "").splitlines(), *(f"not {each}" for each in check.passed_over)]
    return [heading, *(fill(detail, indent=" " * 6) for detail in details)]
