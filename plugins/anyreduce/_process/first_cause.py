"""The rule for which rank's failure to report, when one failure brings the others down."""

import dataclasses
import re
import time
from collections.abc import Iterable

# How long to wait for a primary failure, once a secondary one is known.
CAUSE_TIMEOUT = 3.0
_LOST_PEER = ("CollectiveError", "DistError")  # By name, since this imports no torch.
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int
    error: BaseException
    secondary: bool = False
    when: float = dataclasses.field(default_factory=time.time)


def is_secondary(error: BaseException | None) -> bool:
    """Whether `error` may only follow from another rank's failure."""
    if any(kind.__name__ in _LOST_PEER for kind in type(error).__mro__):
        return True
    return isinstance(error, RuntimeError) and bool(_GLOO_LOST_PEER.search(str(error)))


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
