"""Turns Findings into a Diagnosis. It is pure, so that any user's report can be replayed."""

import dataclasses
from collections.abc import Sequence

from anyreduce._backends.registry import BACKENDS, GLOO, NCCL, STOCK_GLOO, BackendSpec
from anyreduce._cli.doctor.findings import Findings, Trial
from anyreduce._cli.doctor.gpus import USABLE, Gpu, Problem, match_gpus
from anyreduce._cli.doctor.suitability import Verdict, choose_line, find_risks
from anyreduce._errors import BackendError, OptionError
from anyreduce._facts import RankFacts
from anyreduce._init.choose import choose
from anyreduce._init.probe.runner import UNTRIED
from anyreduce._options import Options


@dataclasses.dataclass(frozen=True)
class BackendStatus:
    backend: str
    state: str  # "works", "fails", or "ruled out" with no trial.
    cause: str | None = None
    fix: str | None = None  # While `auto` has another backend, only a cure for this one.


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    gpus: list[Gpu]
    problems: list[Problem]  # Why a visible GPU cannot be used. Any makes doctor exit with 1.
    tried_on: list[str]  # The device of each rank in the trials.
    backends: list[BackendStatus]
    auto: str | None  # The backend for those ranks.
    risks: list[Problem] = dataclasses.field(default_factory=list)  # They spoil only some jobs.
    verdict: Verdict | None = None  # Where there is no problem.


def diagnose(findings: Findings) -> Diagnosis:
    gpus, problems = match_gpus(findings)
    if findings.torch is None:
        return Diagnosis(gpus, problems, [], [], None)
    ranks = trial_ranks(findings)
    statuses = [_status(spec, ranks, findings) for spec in BACKENDS.values()]
    failures = {each.backend: str(each.cause) for each in statuses if each.state != "works"}
    auto = None
    try:
        auto = choose(Options().with_environment(findings.variables), ranks, failures).backend
    except OptionError as error:
        problems.append(Problem(str(error), "Or unset it."))
    except BackendError as error:
        if len({rank.device for rank in ranks}) > 1:  # One GPU needs no backend.
            problems.append(Problem(error._cause, error._fix))
    if auto is None and problems:
        statuses = list(map(_with_advice, statuses))
    devices = [rank.device for rank in ranks]
    verdict = None if problems else choose_line(findings, list(dict.fromkeys(devices)))
    return Diagnosis(gpus, problems, devices, statuses, auto, find_risks(findings), verdict)


def trial_ranks(findings: Findings) -> list[RankFacts]:
    """Return a rank for each GPU that works. With fewer than two, two ranks share a device."""
    built_with = findings.torch.built_with if findings.torch else ()
    usable = [gpu for gpu in match_gpus(findings)[0] if gpu.state == USABLE]
    ranks = [
        RankFacts("", str(gpu.device), gpu.physical_gpu, gpu.name, built_with=built_with)
        for gpu in sorted(usable, key=lambda gpu: (len(str(gpu.device)), gpu.device))
    ]
    return ranks if ranks[1:] else 2 * (ranks or [RankFacts("", "cpu", built_with=built_with)])


def _status(spec: BackendSpec, ranks: Sequence[RankFacts], findings: Findings) -> BackendStatus:
    name = spec.name
    if reason := spec.objection(ranks):
        if spec is NCCL and len({rank.device for rank in ranks}) == 1:
            reason = spec.missing_library(ranks) or "it needs two GPUs"
        return BackendStatus(name, "ruled out", reason)
    trials = [trial for trial in findings.trials if trial.backend == name]
    if not trials:
        return BackendStatus(name, "ruled out", "this report has no trial of it")
    if (failure := trials[0].failure) is not None:
        tried = dict.fromkeys(setting for trial in trials for setting in trial.settings)
        if "unsupported gloo device" in failure:
            failure += ". On Windows, the Gloo of torch 2.8 to 2.10 cannot start."
            return BackendStatus(name, "fails", failure)
        if not (cure := _cure(spec, trials, findings)) and tried:
            failure = f"{failure.rstrip('.')}. None of {', '.join(tried)} cures it."
        return BackendStatus(name, "fails", failure, cure)
    stock = next((t.failure for t in findings.trials if t.backend == STOCK_GLOO.name), None)
    if spec is GLOO and stock:
        fix = 'For a script that has "gloo" written into it, use `anyreduce run`.'
        return BackendStatus(name, "works", f"only as anyreduce's. In stock Gloo, {stock}", fix)
    return BackendStatus(name, "works")


def _with_advice(status: BackendStatus) -> BackendStatus:
    advice = BACKENDS[status.backend].advice if status.state == "fails" else None
    return dataclasses.replace(status, fix=status.fix or advice)


def _cure(spec: BackendSpec, trials: Sequence[Trial], findings: Findings) -> str | None:
    first, last = trials[0], trials[-1]
    if last.failure is None:
        cure = f"Set {' and '.join(last.settings)}, which cures it."
        if "NCCL_SHM_DISABLE=1" in last.settings and findings.system.container:
            cure += " A larger /dev/shm, as from Docker's --shm-size=8g, may do so too."
        return cure
    if UNTRIED in str(first.failure):
        return "Stop other programs that use the GPUs, and try again."
    if spec is GLOO and "GLOO_SOCKET_IFNAME" in findings.variables:
        return "Unset GLOO_SOCKET_IFNAME, which may be the cause."
    return None
