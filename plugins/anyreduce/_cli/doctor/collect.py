"""Looks at this machine, and tries each backend on it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from anyreduce._cli.doctor import torch_child
from anyreduce._cli.doctor.bounded import run_bounded
from anyreduce._cli.doctor.diagnosis import trial_ranks
from anyreduce._cli.doctor.driver import ask_driver
from anyreduce._cli.doctor.findings import Findings, Torch, Trial
from anyreduce._cli.doctor.privacy import anonymize, relevant_variables
from anyreduce._cli.doctor.system import describe_system, installed_version
from anyreduce._facts import RankFacts
from anyreduce._init.choose import PREFERENCE, auto_reduction_over_shm, objection
from anyreduce._init.probe import cache
from anyreduce._init.probe.child import STOCK_GLOO, Child, Job
from anyreduce._init.probe.runner import TIMEOUT_VARIABLE, ProbeResult, judge, probe_timeout
from anyreduce._options import Options
from anyreduce._process.child import module_command, read_report
from anyreduce._rendezvous.sockets import LOOPBACK

Progress = Callable[[str], None]

# For IOMMU or ACS, for a small /dev/shm, and for a false lack of memory.
_NCCL_CURES = ("NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "NCCL_CUMEM_HOST_ENABLE=0")
# Importing torch and starting CUDA may take this many times as long as a probe.
_START_FACTOR = 6


def examine(progress: Progress) -> Findings:
    findings = survey(progress)
    if findings.torch:
        cache.forget_all()  # Or auto could go by an older verdict than this one.
        trials = tuple(_try_backends(trial_ranks(findings), probe_timeout(), progress))
        findings = dataclasses.replace(findings, trials=trials)
    return anonymize(findings)


def survey(progress: Progress) -> Findings:
    """All but the trials of backends. It is not yet anonymous."""
    timeout, system = probe_timeout(), describe_system()
    progress("Looking for GPUs")
    driver = ask_driver(system, timeout)
    torch, torch_error = _examine_torch(_START_FACTOR * timeout)
    version = installed_version("anyreduce") or "(not installed)"
    return Findings(version, system, relevant_variables(), driver, torch, torch_error)


def _examine_torch(timeout: float, first_gpu: int = 0) -> tuple[Torch | None, str | None]:
    command = module_command(torch_child.__name__, timeout, first_gpu)
    lines, failure = run_bounded(command, timeout)
    found, ending, last_words = None, None, ""
    for line in lines:
        if (report := read_report(line)) is None:
            last_words = f", after printing: {line[:200]}"
        elif isinstance(report, str):
            ending = report
        else:
            found, last_words = msgspec.convert(report, Torch), ""
    if failure and failure.startswith("hung"):
        failure += f" ({_START_FACTOR} times {TIMEOUT_VARIABLE})"
    ending = ending or f"the process {failure or 'exited'}{last_words}"
    if found is None:
        return None, ending

    def finished(error: str | None) -> str | None:
        return ending if error == torch_child.UNFINISHED else error

    devices = tuple(dataclasses.replace(each, error=finished(each.error)) for each in found.devices)
    untried = sum(each.error == torch_child.UNFINISHED for each in found.devices) - 1
    if untried > 0:  # One GPU took the process down, which says nothing about those after it.
        tried = len(devices) - untried
        if rest := _examine_torch(timeout, first_gpu + tried)[0]:
            devices = devices[:tried] + (rest.devices or devices[tried:])
    return dataclasses.replace(found, devices=devices, cuda_error=finished(found.cuda_error)), None


def _try_backends(
    ranks: Sequence[RankFacts], timeout: float, progress: Progress
) -> Iterator[Trial]:
    def attempt(backend: str, settings: tuple[str, ...] = ()) -> ProbeResult:
        progress(" ".join(["Trying", backend, *(["with", *settings] if settings else [])]))
        return _probe(backend, ranks, dict(setting.split("=") for setting in settings), timeout)

    for backend in PREFERENCE:
        if objection(backend, Options(), ranks):
            continue
        for settings in [(), *(_cures() if backend == "nccl" else ())]:
            verdict = attempt(backend, settings)
            yield Trial(backend, verdict.failure, settings)
            if not (verdict.failure and verdict.conclusive):
                break
        # Ours shows Gloo host memory alone, and so can pass where a script's own crashes.
        if backend == "gloo" and not verdict.failure and ranks[0].device.startswith("cuda"):
            yield Trial(STOCK_GLOO, attempt(STOCK_GLOO).failure)


def _probe(
    backend: str, ranks: Sequence[RankFacts], variables: Mapping[str, str], timeout: float
) -> ProbeResult:
    reduction = auto_reduction_over_shm(ranks)
    with contextlib.ExitStack() as cleanup:
        children = []
        for rank, facts in enumerate(ranks):
            job = Job(backend, facts.device, rank, len(ranks), LOOPBACK, True, timeout, reduction)
            children.append(Child(job, variables))
            cleanup.callback(children[-1].close)
        return judge(children, timeout)


def _cures() -> list[tuple[str, ...]]:
    """Each alone, and then all together."""
    present = {f"{name}={value}" for name, value in os.environ.items()}
    new = tuple(setting for setting in _NCCL_CURES if setting not in present)
    return [*((setting,) for setting in new), *([new] if len(new) > 1 else [])]
