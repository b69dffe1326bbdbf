"""The timeout of a wait for other ranks, and Ctrl-C during one."""

import contextlib
import contextvars
import functools
import math
import signal
import socket
import threading
from collections.abc import Collection

from anyreduce._errors import timeout_error
from anyreduce._log import log, name_ranks
from anyreduce._patch import setting
from anyreduce._process.timeouts import POLL_INTERVAL, Stopwatch
from anyreduce._rendezvous.sockets import close_on_fork

WARN_AFTER = 60.0


_signal_pipe: tuple[socket.socket, socket.socket] | None = None
_ctrl_c_presses = 0
_call_timeout = contextvars.ContextVar[float | None]("call_timeout", default=None)
# In its block, this thread's calls have the given timeout in place of the group's.
call_timeout = functools.partial(setting, _call_timeout)


def timeout_of_call(default: float) -> float:
    return _call_timeout.get() or default


class Deadline:
    """The limit of one wait. `check` raises at the timeout or on Ctrl-C, and warns once before."""

    def __init__(self, timeout: float, doing: str) -> None:
        self._timeout, self._doing = timeout, doing
        self._stopwatch = Stopwatch()
        self._warned = timeout == math.inf  # A download, say, is no cause for a warning.
        self._off_main_thread = threading.current_thread() is not threading.main_thread()
        # Those so far have been dealt with.
        self._presses = _count_ctrl_c() if self._off_main_thread else 0

    def extend(self, seconds: float) -> None:
        self._timeout += seconds

    def check(self, waiting_for: Collection[int] = (), blocked: float = 0) -> None:
        """Without `waiting_for`, it is not known who is late. `blocked` is as for a Stopwatch."""
        waited = self._stopwatch.read(blocked)
        if waited < POLL_INTERVAL and waited < self._timeout:
            return
        if self._off_main_thread and _count_ctrl_c() > self._presses:
            raise KeyboardInterrupt
        late = name_ranks(waiting_for) if waiting_for else "another rank"
        if waited >= self._timeout:
            raise timeout_error(
                f"Gave up on {late} after {self._timeout:g} s, waiting {self._doing}.\n"
                "See what that process is doing. If it is only slow, give a longer timeout."
            )
        if waited >= WARN_AFTER and not self._warned:
            self._warned = True
            log.warning("Still waiting %s for %s.", self._doing, late)


def let_threads_see_ctrl_c() -> None:
    """Let a Deadline on any thread see Ctrl-C, through the signal wake-up descriptor.

    A GPU's backward pass waits on an autograd thread, and Python signals only the main one. A
    descriptor that the program has set itself is left in place.
    """
    global _signal_pipe
    if _signal_pipe or threading.current_thread() is not threading.main_thread():
        return
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    if earlier != -1:
        signal.set_wakeup_fd(earlier)
    _signal_pipe = close_on_fork(reader), writer


def _count_ctrl_c() -> int:
    """Count the presses so far, since several threads may be waiting, and only one reads each."""
    global _ctrl_c_presses
    with contextlib.suppress(OSError):
        signals = _signal_pipe[0].recv(65536) if _signal_pipe else b""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            _ctrl_c_presses += signals.count(signal.SIGINT)
    return _ctrl_c_presses
