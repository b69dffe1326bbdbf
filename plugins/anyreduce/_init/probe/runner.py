"""Takes the children of one probe from their start to a verdict. It imports no torch."""

import dataclasses
import time
from collections.abc import Callable, Sequence

from anyreduce._init.probe.child import FAILED, PASSED, READY, Child
from anyreduce._log import name_ranks
from anyreduce._options import seconds_from_environment

IMPORT_TIMEOUT = 300.0
TIMEOUT_VARIABLE = "ANYREDUCE_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 20.0
_LONGEST_TIMEOUT = 86400.0  # A child's own watchdog cannot count much further.
_POLL_INTERVAL = 0.05

Status = Sequence[str]  # A state and its detail.
Share = Callable[[list[Status]], list[Status]]


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    failure: str | None  # None is a pass.
    conclusive: bool = True


def probe_timeout() -> float:
    return min(seconds_from_environment(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT), _LONGEST_TIMEOUT)


def judge(children: Sequence[Child], timeout: float, share: Share = list) -> ProbeResult:
    """Where other processes have children too, `share` turns our statuses into everyone's."""

    def wait_for(goal: str, seconds: float, late: str) -> tuple[str | None, list[Status]]:
        """In step with the other parents, so that one child's failure ends every wait."""
        deadline = time.monotonic() + seconds
        while True:
            own: list[Status] = [child.status for child in children]
            if time.monotonic() > deadline:
                own = [status if status[0] in (goal, FAILED) else (FAILED, late) for status in own]
            statuses = share(own)
            if first := next((status for status in statuses if status[0] == FAILED), None):
                failed = name_ranks(rank for rank, status in enumerate(statuses) if status == first)
                return (late if first[1] == late else f"on {failed} {first[1]}"), statuses
            if all(status[0] == goal for status in statuses):
                return None, statuses
            time.sleep(_POLL_INTERVAL)

    # A slow disk, or a GPU that is busy or full, says nothing about the backend.
    failure, statuses = wait_for(READY, IMPORT_TIMEOUT, "did not start")
    if failure:
        return ProbeResult(f"it could not be tried: the probe {failure}", conclusive=False)
    for child in children:
        child.begin(statuses[0][1])
    late = f"hung for {timeout:g} s ({TIMEOUT_VARIABLE} sets the limit)"
    failure, _ = wait_for(PASSED, timeout, late)
    return ProbeResult(failure and f"the probe {failure}")
