"""Watches a job's child processes, and finds whose failure has brought the others down."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from anyreduce._errors import CollectiveError
from anyreduce._process.child import ChildProcess, MultiprocessingChild, kill_tree
from anyreduce._process.timeouts import polling

Child = TypeVar("Child", bound=ChildProcess | MultiprocessingChild)


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int
    error: BaseException
    secondary: bool = False
    when: float = dataclasses.field(default_factory=time.time)


def is_secondary(error: BaseException | None) -> bool:
    """Whether `error` may only follow from another rank's failure."""
    return isinstance(error, CollectiveError)


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """Return the first failure that is not secondary, or else the first of all.

    `failures` may wait for each to happen. It is read no further than need be.
    """
    first = None
    for failure in failures:
        if not failure.secondary:
            return failure
        first = first or failure
    return first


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
        for _ in polling(timeout):
            if not self.running() or until():
                return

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
            for waited in polling():
                if until() or waited >= deadline:
                    return
                codes = {rank: child.exit_code for rank, child in pending.items()}
                found = [failure for each in codes.items() if (failure := failure_of(*each))]
                pending = {rank: pending[rank] for rank, code in codes.items() if code is None}
                for failure in sorted(found, key=lambda failure: failure.when):
                    pending.pop(failure.rank, None)
                    deadline = min(deadline, waited + cause_timeout)
                    yield failure
                if not pending:
                    return

        return first_cause(failures())
