"""The rule for which rank's failure to report, when one failure brings the others down."""

import dataclasses
import time
from collections.abc import Iterable

from anyreduce._errors import CollectiveError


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
