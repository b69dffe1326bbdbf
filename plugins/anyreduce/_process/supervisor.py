"""Watches a job's child processes from their parent."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from anyreduce._process.child import ChildProcess, MultiprocessingChild, kill_tree
from anyreduce._process.first_cause import Failure, first_cause

Child = TypeVar("Child", bound=ChildProcess | MultiprocessingChild)

_POLL_INTERVAL = 0.02


class Supervisor(Generic[Child]):
    """Waits for `children`, one for each rank, and finds which failed first. None outlives it."""

    def __init__(self) -> None:
        self.children: list[Child] = []

    def __enter__(self) -> "Supervisor[Child]":
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self.running():
            kill_tree(child.pid)
        for child in self.children:
            child.close()

    def running(self) -> list[Child]:
        return [child for child in self.children if child.exit_code is None]

    def wait(self, timeout: float, until: Callable[[], object] = bool) -> None:
        """Wait for every child to exit, for `until()` to be true, or for the timeout."""
        deadline = time.monotonic() + timeout
        while self.running() and not until() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)

    def wait_for_failure(
        self,
        failure_of: Callable[[int, int | None], Failure | None],
        cause_timeout: float,
        until: Callable[[], object] = bool,
    ) -> Failure | None:
        """Return the first cause, or None if all succeed or `until()` comes true.

        `failure_of(rank, exit_code)` says whether a rank has failed, which it can before it exits.
        After a secondary failure, the others have `cause_timeout` seconds to show a primary one.
        """

        def failures() -> Iterator[Failure]:
            pending, deadline = dict(enumerate(self.children)), math.inf
            while pending and not until() and time.monotonic() < deadline:
                codes = {rank: child.exit_code for rank, child in pending.items()}
                found = [failure for each in codes.items() if (failure := failure_of(*each))]
                pending = {rank: pending[rank] for rank, code in codes.items() if code is None}
                for failure in sorted(found, key=lambda failure: failure.when):
                    pending.pop(failure.rank, None)
                    deadline = min(deadline, time.monotonic() + cause_timeout)
                    yield failure
                time.sleep(_POLL_INTERVAL if pending else 0)

        return first_cause(failures())
