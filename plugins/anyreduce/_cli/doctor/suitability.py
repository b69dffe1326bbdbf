"""Finds what could still spoil training on a working machine, and the line that suits its GPUs."""

import dataclasses
from collections.abc import Iterator, Sequence

from anyreduce._cli.doctor.findings import Card, Findings
from anyreduce._cli.doctor.gpus import Problem
from anyreduce._init.probe.runner import UNTRIED

# A DataLoader keeps two batches there for each worker, and a batch of images takes some 40 MB.
_ENOUGH_DEV_SHM = 1 << 30
# Below these parts of the best card's, DDP wastes much of that card.
_LIKE_MEMORY, _LIKE_SPEED, _LIKE_COPY_RATE = 0.8, 0.7, 0.5
_FEW_LANES = 4


@dataclasses.dataclass(frozen=True)
class Verdict:
    reason: str
    line: str


def find_risks(findings: Findings) -> list[Problem]:
    risks = []
    size, container = findings.system.dev_shm_bytes, findings.system.container
    if size is not None and size < _ENOUGH_DEV_SHM:
        fix = "Start the container with --shm-size=8g."
        if container == "Kubernetes":
            fix = "Mount an emptyDir with `medium: Memory` there, as Docker's --shm-size=8g would."
        elif not container:
            fix = "Run `sudo mount -o remount,size=8g /dev/shm`. Docker takes --shm-size=8g."
        cause = (
            f"/dev/shm has only {size >> 20} MiB. DataLoader workers pass their batches through "
            "it, and die with a bus error when it is full. anyreduce itself needs none."
        )
        risks.append(Problem(cause, f"{fix} Or set num_workers=0."))
    failure = (findings.direct_copies and findings.direct_copies.failure) or ""
    if findings.cards_error or UNTRIED in failure:
        cause = "Some checks of the GPUs could not run, so the advice below may not suit them."
        risks.append(Problem(cause, "Stop other programs that use the GPUs, and try again."))
    if failure and UNTRIED not in failure:
        cause = (
            "Direct copies between the GPUs are broken, so nn.DataParallel and device_map can "
            "hang or give wrong results with no error."
        )
        fix = (
            "Switch off the IOMMU (VT-d, AMD-Vi) or ACS in the BIOS. Until then, use split(), "
            "or start the program with `anyreduce run`, which sends those two through the host."
        )
        risks.append(Problem(cause, fix))
    return risks


def choose_line(findings: Findings, devices: Sequence[str]) -> Verdict:
    """`devices` are those that can be used, or the CPU."""
    assert findings.torch
    if len(devices) == 1:
        return Verdict(f"To train on {devices[0]}, start your script so:", "anyreduce run train.py")
    split = "model = anyreduce.split(model, chunks=4)"
    is_cuda = devices[0].startswith("cuda")
    if is_cuda and "distributed" not in findings.torch.built_with:
        return Verdict(
            "This torch has no torch.distributed, so use the GPUs from one process:", split
        )
    if difference := next(_differences(findings.cards), None):
        return Verdict(f"{difference}, so share the model's layers among the GPUs:", split)
    return Verdict(
        "Start a process on each GPU. That suits a script that runs under torchrun, such as one "
        "with Transformers' Trainer:",
        f"anyreduce run -n {len(devices)} train.py",
    )


def _differences(cards: Sequence[Card]) -> Iterator[str]:
    def lagging(values: Sequence[float | None], enough: float) -> Iterator[Card]:
        best = max(filter(None, values), default=0)
        return (
            card for card, each in zip(cards, values, strict=True) if each and each < enough * best
        )

    for card in lagging([each.memory_bytes for each in cards], _LIKE_MEMORY):
        yield f"{card.device} has less memory than another GPU"
    for card in lagging([each.speed for each in cards], _LIKE_SPEED):
        yield f"{card.device} is slower than another GPU"
    narrow = [card for card in cards if card.pcie_lanes and card.pcie_lanes <= _FEW_LANES]
    for card in [
        *lagging([each.copy_bytes_per_second for each in cards], _LIKE_COPY_RATE),
        *narrow,
    ]:
        yield f"{card.device} is in a slow slot"
