"""The grace periods that must fit together, in seconds, and the clocks of a wait that polls."""

import math
import time
from collections.abc import Iterator

# On Windows a signal does not interrupt select().
POLL_INTERVAL = 0.1
# Where only one rank can know who is late, the others wait this much longer, to hear it.
REPORT_DELAY = 2.0
# For the main thread of a rank to notice by itself that its job is over.
GRACE = 3.0
# Once it has, it may be saving a checkpoint.
CLEANUP_GRACE = 60.0
# Peers learn of a death a moment before its parent can. Well under GRACE, after which a rank's
# watchdog may end it, and that exit would look like the cause.
FUNCTION_CAUSE_TIMEOUT = 1.0
# A script's failure shows only when it exits, which can be slower than those that it brought down.
SCRIPT_CAUSE_TIMEOUT = 10.0
# After a failure, for the other ranks to save. A process that is stuck in a driver never ends.
STOP_TIMEOUT = 30.0

# A wait looks at the clock more often than this, unless its process is paused.
_LONGEST_GAP = 0.5


def polling(timeout: float = math.inf, interval: float = POLL_INTERVAL / 5) -> Iterator[float]:
    """Yield the seconds so far until the timeout, and sleep in between."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout:
        yield waited
        time.sleep(interval)


class Stopwatch:
    """Times a wait that polls. It leaves out pauses, such as Ctrl-Z or a laptop's sleep.

    Attributes:
        was_paused: Whether there has been one.
    """

    def __init__(self) -> None:
        self.was_paused = False
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self, blocked: float = 0) -> float:
        """Return the seconds so far. A call may have `blocked` for so long since the last read."""
        gap = (now := time.monotonic()) - self._last
        self.was_paused |= gap > 10 * _LONGEST_GAP + blocked
        self._last, self._seconds = now, self._seconds + min(gap, _LONGEST_GAP + blocked)
        return self._seconds
