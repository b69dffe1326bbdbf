"""Waits for a socket without going to sleep, since waking takes longer than a small collective."""

import functools
import os
import select
import socket
import time
from collections.abc import Callable

# Where ranks outnumber cores, the one that is waited for may need this very core.
_give_way = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


def readiness(sock: socket.socket) -> Callable[[], object]:
    """A quick test of whether `sock` has something to read."""
    if not hasattr(select, "poll"):
        return lambda: select.select([sock], [], [], 0)[0]
    poller = select.poll()  # select() cannot take a descriptor above 1023.
    poller.register(sock, select.POLLIN)
    return functools.partial(poller.poll, 0)


def receive_by(
    deadline: float, sock: socket.socket, is_readable: Callable[[], object], size: int
) -> bytes:
    """Up to `size` bytes. Nothing if they come late, or if the connection has ended."""
    while not is_readable():
        if time.perf_counter() > deadline:
            return b""
        _give_way()
    try:
        return sock.recv(size)
    except OSError:
        return b""
