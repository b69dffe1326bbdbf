"""Finds the devices, and runs each check in a process of its own, which may hang or crash."""

import dataclasses
import importlib.util
import sys
import tempfile
import time
from collections.abc import Sequence

import click
import msgspec

from anyreduce._cli.doctor.collect import collect_environment
from anyreduce._cli.doctor.gpus import USABLE, match_gpus
from anyreduce._cli.doctor.privacy import anonymize
from anyreduce._cli.output import show_progress
from anyreduce._cli.verify.results import (
    COMM_HOOK,
    FAIL,
    FSDP,
    PASS,
    PYTORCH,
    SKIP,
    SPLIT,
    Check,
    Results,
    describe_devices,
)
from anyreduce._init.probe.cache import installed_version
from anyreduce._init.probe.runner import TIMEOUT_VARIABLE, probe_timeout
from anyreduce._options import Options, parse_choice
from anyreduce._process.child import ChildProcess
from anyreduce._versions import ADAPTERS

# Times the probe's timeout: a check imports a framework in every rank, and may probe twice.
_FACTOR = 15
_LINES_KEPT = 200
_FRAMEWORKS = {**dict.fromkeys((PYTORCH, COMM_HOOK, FSDP, SPLIT), ("torch",)), **ADAPTERS}
_DISTRIBUTIONS = ("anyreduce", "torch", "lightning", "pytorch-lightning", "ray")


def verify(names: Sequence[str]) -> Results:
    """Run the checks of the named frameworks, or of all."""
    names = [parse_choice("FRAMEWORK", name, _FRAMEWORKS) for name in names]
    Options().with_environment()  # A mistyped variable is refused once, and not by each check.
    findings = collect_environment()
    gpus, problems = match_gpus(findings)
    usable = [gpu for gpu in gpus if gpu.state == USABLE]

    checks = [Check("devices", FAIL, f"{each.cause}\n{each.fix}") for each in problems]
    devices = [each.device for each in findings.torch.devices] if findings.torch else []
    can_split = "cuda:1" in devices
    has_distributed = bool(findings.torch and findings.torch.built_with)
    possible = {SPLIT: can_split, COMM_HOOK: has_distributed, FSDP: has_distributed}
    names = names or [name for name in _FRAMEWORKS if possible.get(name, True)]
    for name in () if problems else dict.fromkeys(names):
        if name == SPLIT and not can_split:
            checks.append(Check(name, SKIP, "It needs two CUDA GPUs."))
            continue
        if not any(map(importlib.util.find_spec, _FRAMEWORKS[name])):
            checks.append(Check(name, SKIP, "It is not installed."))
            continue
        placements = _placements(devices)
        if name in (COMM_HOOK, FSDP) and not (placements := [p for p in placements if p[1:]]):
            checks.append(Check(name, SKIP, "It needs two ranks."))
        for ranks in placements:
            show_progress(f"Training through {name}, {describe_devices(name, ranks)}")
            checks.append(_run(name, ranks))

    versions = {name: version for name in _DISTRIBUTIONS if (version := installed_version(name))}
    gpu_names = tuple(gpu.name for gpu in usable)
    results = Results(versions, findings.system, findings.variables, gpu_names, tuple(checks))
    return anonymize(results)


def _placements(devices: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each check's devices. One CUDA GPU is tried alone, and then shared by two ranks."""
    if list(devices) == ["cuda:0"]:
        return [("cuda:0",), ("cuda:0", "cuda:0")]
    return [tuple(devices) or ("cpu", "cpu")]


def _run(name: str, devices: tuple[str, ...]) -> Check:
    # With -m, since Lightning starts its other ranks by running the main module again.
    command = [sys.executable, "-m", "anyreduce._cli.verify.child", name, *devices]
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="anyreduce-", ignore_cleanup_errors=True) as folder:
        child = ChildProcess(command, output="capture", cwd=folder)
        failure = child.finish(_FACTOR * probe_timeout(), f"{_FACTOR} times {TIMEOUT_VARIABLE}")
    reports = msgspec.convert(child.reports, list[Check])

    check = reports[0] if reports else Check(name, PASS)
    if check.state == PASS and (failure or not reports):
        cause = f"The process {failure or 'exited'}{' after it had trained' if reports else ''}"
        check = dataclasses.replace(check, state=FAIL, cause=f"{cause}.")
    return dataclasses.replace(
        check,
        devices=devices,
        seconds=round(time.monotonic() - started, 1),
        output=tuple(map(click.unstyle, child.lines[-_LINES_KEPT:])) if check.state == FAIL else (),
    )
