"""Findings in, a judgement out. Pure, so that any user's report can be replayed."""

import dataclasses
from collections.abc import Sequence

from anyreduce._cli.doctor.findings import Findings, Trial
from anyreduce._cli.doctor.gpus import USABLE, Gpu, Problem, account_for_gpus
from anyreduce._errors import AnyReduceError, OptionError
from anyreduce._facts import RankFacts
from anyreduce._init.choose import PREFERENCE, choose, objection
from anyreduce._init.probe.child import STOCK_GLOO
from anyreduce._options import Options


@dataclasses.dataclass(frozen=True)
class BackendStatus:
    backend: str
    state: str  # "works", "fails", or "ruled out" with no trial.
    cause: str | None = None
    fix: str | None = None


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    gpus: list[Gpu]
    problems: list[Problem]  # Why a visible GPU cannot be used. Any makes doctor exit with 1.
    tried_on: list[str]  # The device of each rank in the trials.
    backends: list[BackendStatus]
    auto: str | None  # The backend for those ranks.


def diagnose(findings: Findings) -> Diagnosis:
    gpus, problems = account_for_gpus(findings)
    if findings.torch is None:
        return Diagnosis(gpus, problems, [], [], None)
    ranks = trial_ranks(findings)
    verdicts = [_verdict(backend, ranks, findings) for backend in PREFERENCE]
    failures = {each.backend: str(each.cause) for each in verdicts if each.state != "works"}
    try:
        auto = choose(Options().with_environment(findings.variables), ranks, failures).backend
    except AnyReduceError as error:
        auto = None
        # One GPU needs no backend, but a variable that cannot be read stops it too.
        if len({rank.device for rank in ranks}) > 1 or isinstance(error, OptionError):
            cause, _, fix = str(error).rpartition("\n")
            problems.append(Problem(cause or fix, fix if cause else "Or unset it."))
    return Diagnosis(gpus, problems, [rank.device for rank in ranks], verdicts, auto)


def trial_ranks(findings: Findings) -> list[RankFacts]:
    """One on each GPU that works. With fewer than two of those, two ranks share a device."""
    built_with = findings.torch.built_with if findings.torch else ()
    usable = [gpu for gpu in account_for_gpus(findings)[0] if gpu.state == USABLE]
    ranks = [
        RankFacts("", str(gpu.device), gpu.physical_gpu, gpu.name, built_with=built_with)
        for gpu in sorted(usable, key=lambda gpu: (len(str(gpu.device)), gpu.device))
    ]
    return ranks if ranks[1:] else 2 * (ranks or [RankFacts("", "cpu", built_with=built_with)])


def _verdict(backend: str, ranks: Sequence[RankFacts], findings: Findings) -> BackendStatus:
    if reason := objection(backend, Options(), ranks):
        if backend == "nccl" and len({rank.device for rank in ranks}) == 1:
            reason = "it needs two GPUs" if "nccl" in ranks[0].built_with else _unbuilt(ranks[0])
        return BackendStatus(backend, "ruled out", reason, _fix_for_absence(reason, findings))
    trials = [trial for trial in findings.trials if trial.backend == backend]
    if not trials:
        return BackendStatus(backend, "ruled out", "this report has no trial of it")
    if trials[0].failure is not None:
        return BackendStatus(
            backend, "fails", trials[0].failure, _fix_for_failure(trials, findings)
        )
    as_stock = next((each.failure for each in findings.trials if each.backend == STOCK_GLOO), None)
    if backend == "gloo" and as_stock:
        fix = 'For a script that has "gloo" written into it, use `anyreduce run`.'
        return BackendStatus(
            backend, "works", f"only as anyreduce's. In stock Gloo, {as_stock}", fix
        )
    return BackendStatus(backend, "works")


def _unbuilt(rank: RankFacts) -> str:
    return f"torch was built without {'NCCL' if rank.built_with else 'torch.distributed'}"


def _fix_for_absence(reason: str, findings: Findings) -> str | None:
    if "without torch.distributed" in reason:
        return "Use shm, which needs none. Scripts that call torch.distributed need group.wrap()."
    if "without NCCL" in reason and findings.torch and findings.torch.cuda:
        return 'Use shm. For a script that has "nccl" written into it, use `anyreduce run`.'
    return None


def _fix_for_failure(trials: Sequence[Trial], findings: Findings) -> str:
    first, last = trials[0], trials[-1]
    if last.failure is None:
        cure = f"Set {' and '.join(last.settings)}, which cures it."
        if "NCCL_SHM_DISABLE=1" in last.settings and findings.system.container:
            cure += " A larger /dev/shm, as from Docker's --shm-size=8g, may do so too."
        return cure
    if "could not be tried" in str(first.failure):
        return "Stop other programs that use the GPUs, and try again."
    if first.backend == "shm":
        return 'A sandbox may forbid shared memory or local sockets. Use backend="gloo".'
    if first.backend == "nccl":
        tried = dict.fromkeys(setting for trial in trials for setting in trial.settings)
        none = f"None of {', '.join(tried)} cures it. " if tried else ""
        return f"{none}Use shm, or set NCCL_DEBUG=INFO to hear more from NCCL."
    if "unsupported gloo device" in str(first.failure):
        return "Use shm. On Windows, the Gloo of torch 2.8 to 2.10 cannot start."
    if "GLOO_SOCKET_IFNAME" in findings.variables:
        return "Unset GLOO_SOCKET_IFNAME, or use shm."
    return "Use shm. On one host it does all that Gloo does."
