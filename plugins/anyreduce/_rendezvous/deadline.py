"""The timeout of a wait for other ranks, and Ctrl-C during one."""

import contextlib
import math
import signal
import socket
import threading
import time
from collections.abc import Collection

from anyreduce._errors import CollectiveError
from anyreduce._log import log, name_ranks
from anyreduce._rendezvous.sockets import close_on_fork

# On Windows a signal does not interrupt select().
POLL_INTERVAL = 0.1
WARN_AFTER = 60.0
# Where only one rank can know who is late, the others wait this much longer, to hear it.
REPORT_DELAY = 2.0

_signal_pipe: tuple[socket.socket, socket.socket] | None = None


class Deadline:
    """The limit of one wait. `check` raises at the timeout or on Ctrl-C, and warns once before."""

    def __init__(self, timeout: float, doing: str) -> None:
        self._timeout, self._doing = timeout, doing
        self._started = time.monotonic()
        self._warned = timeout == math.inf  # A download, say, is no cause for a warning.
        self._off_main_thread = threading.current_thread() is not threading.main_thread()
        if self._off_main_thread:
            _take_signals()  # Older ones have been dealt with.

    def check(self, waiting_for: Collection[int]) -> None:
        waited = time.monotonic() - self._started
        if waited < POLL_INTERVAL and waited < self._timeout:
            return
        if self._off_main_thread and _ctrl_c_was_pressed():
            raise KeyboardInterrupt
        if waited >= self._timeout:
            raise CollectiveError(
                f"Gave up on {name_ranks(waiting_for)} after {self._timeout:g} s, waiting "
                f"{self._doing}.\nSee what that process is doing. If it is only slow, "
                "give a longer timeout."
            )
        if waited >= WARN_AFTER and not self._warned:
            self._warned = True
            log.warning("Still waiting %s for %s.", self._doing, name_ranks(waiting_for))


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


def _take_signals() -> bytes:
    with contextlib.suppress(OSError):
        return _signal_pipe[0].recv(65536) if _signal_pipe else b""
    return b""


def _ctrl_c_was_pressed() -> bool:
    interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return interrupts and signal.SIGINT in _take_signals()
