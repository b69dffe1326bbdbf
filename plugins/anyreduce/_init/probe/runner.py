"""Starts a probe's child processes, and waits for their result. It imports no torch."""

import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyreduce._backends.registry import BackendSpec
from anyreduce._facts import RankFacts, all_have_distributed, on_one_host, ranks_by_host
from anyreduce._log import name_ranks
from anyreduce._options import seconds_from_environment
from anyreduce._process.child import ChildProcess, describe_exit, module_command
from anyreduce._process.supervisor import Supervisor
from anyreduce._process.timeouts import Stopwatch
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK

STARTING, READY, PASSED, FAILED = "starting", "ready", "passed", "failed"
# doctor's stored reports mark an inconclusive result by these words alone, so they cannot change.
UNTRIED = "could not be tried"
IMPORT_TIMEOUT = 300.0
TIMEOUT_VARIABLE = "ANYREDUCE_PROBE_TIMEOUT"
# NCCL is reported to take 55 s to start on eight GPUs, nearly all of it loading kernels.
_SECONDS_PER_RANK = 10.0
_LONGEST_TIMEOUT = 86400.0  # A child's own watchdog cannot count much further.
_POLL_INTERVAL = 0.05

Status = Sequence[str]  # A state and its detail.


class ProbeJob(NamedTuple):
    implementation: str
    device: str
    rank: int
    world_size: int
    address: str  # Of rank 0.
    local: bool
    with_store: bool
    reduction: str
    timeout: float


class ProbeResult(NamedTuple):
    failure: str | None  # None is a pass.
    conclusive: bool = True


def probe_timeout(ranks: Sequence[RankFacts] = ()) -> float:
    default = _SECONDS_PER_RANK * max([2, *map(len, ranks_by_host(ranks))])
    return min(seconds_from_environment(TIMEOUT_VARIABLE, default), _LONGEST_TIMEOUT)


def run_probe(
    spec: BackendSpec,
    ranks: Sequence[RankFacts],
    timeout: float,
    rendezvous: Rendezvous | None = None,
    variables: Mapping[str, str] | None = None,
) -> ProbeResult:
    """Try a backend in a child for each of `ranks`. With a `rendezvous`, each starts its own."""
    local = on_one_host(ranks)
    address = rendezvous.address if rendezvous and not local else LOOPBACK
    # Between hosts, only the link is on trial, and not the shm within each.
    reduction = spec.auto_reduction(ranks) if local else spec.reductions[0]
    shared = len(ranks), address, local, all_have_distributed(ranks), reduction, timeout
    stopwatch = Stopwatch()

    def wait_for(goal: str, seconds: float, late: str) -> tuple[str | None, list[Status]]:
        """Poll in step with the other parents, so that one child's failure ends every wait."""
        deadline = stopwatch.read() + seconds
        while True:
            own = [_status(child) for child in supervisor.children]
            if stopwatch.read() > deadline:
                own = [status if status[0] in (goal, FAILED) else (FAILED, late) for status in own]
            statuses = rendezvous.gather(own[0]) if rendezvous else own
            if first := next((status for status in statuses if status[0] == FAILED), None):
                failed = name_ranks(rank for rank, status in enumerate(statuses) if status == first)
                return (late if first[1] == late else f"on {failed} {first[1]}"), statuses
            if all(status[0] == goal for status in statuses):
                return None, statuses
            time.sleep(_POLL_INTERVAL)

    with Supervisor[ChildProcess]() as supervisor:
        for rank in [rendezvous.rank] if rendezvous else range(len(ranks)):
            job = ProbeJob(spec.implementation, ranks[rank].device, rank, *shared)
            # A module, so that the user's script is not imported again.
            command = module_command("anyreduce._init.probe", json.dumps(job))
            supervisor.children.append(
                ChildProcess(command, variables, "capture", stdin=subprocess.PIPE)
            )
        # A slow disk, or a GPU that is busy or full, says nothing about the backend.
        failure, statuses = wait_for(READY, IMPORT_TIMEOUT, "did not start")
        if failure:
            return ProbeResult(f"it {UNTRIED}: the probe {failure}", conclusive=False)
        for child in supervisor.children:
            child.write_line(statuses[0][1])  # Rank 0's port and token.
        stopwatch.was_paused = False
        late = f"hung for {timeout:g} s ({TIMEOUT_VARIABLE} sets the limit)"
        failure, _ = wait_for(PASSED, timeout, late)
        paused = (
            any(rendezvous.gather(stopwatch.was_paused)) if rendezvous else stopwatch.was_paused
        )
        if failure and paused:  # The library's own clock, and the child's, ran on.
            return ProbeResult(f"it {UNTRIED}: the job was paused", conclusive=False)
        return ProbeResult(failure and f"the probe {failure}")


def probe_copies(
    cards: Sequence[object], variables: Mapping[str, str] | None = None
) -> ProbeResult:
    """Try direct copies between GPUs, in one child."""
    timeout = probe_timeout()
    command = module_command("anyreduce._split.peer_copies", timeout, *cards)
    child = ChildProcess(command, variables, "capture")
    ending = child.finish(IMPORT_TIMEOUT + timeout)
    if not child.reports:
        return ProbeResult(f"direct copies {UNTRIED}: the probe {ending}", conclusive=False)
    if child.reports[-1] == READY:
        return ProbeResult(f"a direct copy crashed, or hung for {timeout:g} s ({TIMEOUT_VARIABLE})")
    return ProbeResult(child.reports[-1])


def _status(child: ChildProcess) -> Status:
    if (code := child.exit_code) is not None:
        child.close()
    status = child.reports[-1] if child.reports else (STARTING, "")
    if code is not None and status[0] in (STARTING, READY):
        return FAILED, f"crashed with {describe_exit(code)}{child.last_output}"
    return status
