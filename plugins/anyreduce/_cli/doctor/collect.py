"""Collects doctor's Findings: looks at this machine, and probes each backend on it."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from anyreduce._backends.registry import BACKENDS, GLOO, STOCK_GLOO, BackendSpec
from anyreduce._cli.doctor import torch_child
from anyreduce._cli.doctor.diagnosis import trial_ranks
from anyreduce._cli.doctor.findings import Card, DirectCopies, Findings, Torch, Trial
from anyreduce._cli.doctor.privacy import anonymize, relevant_variables
from anyreduce._cli.doctor.system import ask_driver, ask_for_links, describe_system
from anyreduce._cli.output import show_progress
from anyreduce._facts import RankFacts
from anyreduce._init.probe import cache
from anyreduce._init.probe.runner import (
    TIMEOUT_VARIABLE,
    ProbeResult,
    probe_copies,
    probe_timeout,
    run_probe,
)
from anyreduce._intercept.enabling import state
from anyreduce._process.child import ChildProcess, module_command

# Importing torch and starting CUDA may take this many times as long as a probe.
_START_FACTOR = 6


def collect_findings() -> Findings:
    findings = collect_environment()
    if findings.torch:
        cache.forget_all()  # Or auto could go by an older result than this one.
        ranks = trial_ranks(findings)
        trials = tuple(_probe_backends(ranks, probe_timeout(ranks)))
        findings = dataclasses.replace(findings, trials=trials)
        if gpus := {r.device: r.physical_gpu for r in ranks if r.device.startswith("cuda")}:
            findings = _with_cards(findings, gpus)
    return anonymize(findings)


def collect_environment() -> Findings:
    """Return the findings that need no trial or measurement, not yet anonymized."""
    timeout, system = probe_timeout(), describe_system()
    show_progress("Looking for GPUs")
    driver = ask_driver(system, timeout)
    torch, torch_error = _inspect_torch(_START_FACTOR * timeout)
    version = cache.installed_version("anyreduce") or "(not installed)"
    return Findings(
        version, system, relevant_variables(), driver, torch, torch_error, enabled=state()
    )


def _with_cards(findings: Findings, gpus: Mapping[str, str | None]) -> Findings:
    """`gpus` has the driver's number for each device."""
    show_progress("Measuring the GPUs")
    timeout = _START_FACTOR * probe_timeout()
    command = module_command("anyreduce._cli.doctor.measuring", timeout, *gpus)
    child = ChildProcess(command, output="capture")
    failure = child.finish(timeout)
    error = failure and f"the process {failure}{child.last_output}"
    links = ask_for_links(probe_timeout())  # Now, since an idle card may give up lanes.
    measured = msgspec.convert(child.reports, list[Card])
    cards = tuple(
        dataclasses.replace(each, **links.get(gpus[each.device], {})) for each in measured
    )
    copies = None
    if len(gpus) > 1:
        show_progress("Trying direct copies")
        copies = DirectCopies(probe_copies(list(gpus)).failure)
    return dataclasses.replace(findings, cards=cards, cards_error=error, direct_copies=copies)


def _inspect_torch(timeout: float, first_gpu: int = 0) -> tuple[Torch | None, str | None]:
    child = ChildProcess(module_command(torch_child.__name__, timeout, first_gpu), output="capture")
    failure = child.finish(timeout, f"{_START_FACTOR} times {TIMEOUT_VARIABLE}")
    found, ending = None, None
    for report in child.reports:
        if isinstance(report, str):
            ending = report
        else:
            found = msgspec.convert(report, Torch)
    ending = ending or f"the process {failure or 'exited'}{child.last_output}"
    if found is None:
        return None, ending

    def finished(error: str | None) -> str | None:
        return ending if error == torch_child.UNFINISHED else error

    devices = tuple(dataclasses.replace(each, error=finished(each.error)) for each in found.devices)
    untried = sum(each.error == torch_child.UNFINISHED for each in found.devices) - 1
    if untried > 0:  # One GPU took the process down, which says nothing about those after it.
        tried = len(devices) - untried
        if rest := _inspect_torch(timeout, first_gpu + tried)[0]:
            devices = devices[:tried] + (rest.devices or devices[tried:])
    return dataclasses.replace(found, devices=devices, cuda_error=finished(found.cuda_error)), None


def _probe_backends(ranks: Sequence[RankFacts], timeout: float) -> Iterator[Trial]:
    def probe(spec: BackendSpec, settings: tuple[str, ...] = ()) -> ProbeResult:
        show_progress(" ".join(["Trying", spec.name, *(["with", *settings] if settings else [])]))
        return run_probe(spec, ranks, timeout, variables=dict(each.split("=") for each in settings))

    for spec in BACKENDS.values():
        if spec.objection(ranks):
            continue
        for settings in [(), *_workarounds(spec)]:
            failure, conclusive = probe(spec, settings)
            yield Trial(spec.name, failure, settings)
            if not (failure and conclusive):
                break
        # Ours shows Gloo host memory alone, and so can pass where a script's own crashes.
        if spec is GLOO and not failure and ranks[0].device.startswith("cuda"):
            yield Trial(STOCK_GLOO.name, probe(STOCK_GLOO).failure)


def _workarounds(spec: BackendSpec) -> list[tuple[str, ...]]:
    """Return each that is not yet set on its own, and then all of them together."""
    present = {f"{name}={value}" for name, value in os.environ.items()}
    new = tuple(setting for setting in spec.workarounds if setting not in present)
    return [*((setting,) for setting in new), *([new] if len(new) > 1 else [])]
