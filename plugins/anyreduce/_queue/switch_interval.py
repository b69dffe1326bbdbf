"""Lets a background call have the GIL promptly, where another thread is busy with Python."""

import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator

# Python's own 5 ms is paid after every socket call and operator, which each take microseconds.
_INTERVAL = 20e-6

_lock = threading.Lock()
_users = 0
_earlier = 0.0


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Shorten Python's switch interval while any thread is in this block."""
    global _users, _earlier
    with _lock:
        if not _users:
            _earlier = sys.getswitchinterval()
            sys.setswitchinterval(_INTERVAL)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _restore() -> None:
    # Unless the program has set its own meanwhile.
    if math.isclose(sys.getswitchinterval(), _INTERVAL, abs_tol=1.5e-6):
        sys.setswitchinterval(_earlier + 1e-7)  # It is cut down to whole microseconds.


def _reset_in_child() -> None:
    global _lock, _users
    if _users:
        _restore()
    _lock, _users = threading.Lock(), 0


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_in_child)
