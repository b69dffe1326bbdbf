"""Socket helpers: listening, keep-alive, and closing in forked children."""

import contextlib
import errno
import ipaddress
import math
import os
import selectors
import socket
import sys
import weakref

import psutil

LOOPBACK = "127.0.0.1"
# Neither holds a descriptor of its own, which a forked child would share.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
# How the system says that it has given up on the other host.
UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETRESET)
_LONGEST_SILENCE = 20 * 86400.0  # Linux counts it in milliseconds, in a C int.

_closed_on_fork: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """Close `sock` in forked children, or a DataLoader worker would hide its parent's death."""
    if sock.family in (socket.AF_INET, socket.AF_INET6):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _closed_on_fork.add(sock)
    return sock


def listen(port: int, *, local: bool) -> socket.socket:
    """Open a TCP listener on loopback or, for ranks on other hosts, on every interface."""
    if not local and socket.has_dualstack_ipv6():
        return close_on_fork(
            socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        )
    return close_on_fork(socket.create_server((LOOPBACK if local else "", port)))


def reserve_port() -> int:
    """Return a free port, for a process that will listen on it once it has started."""
    with listen(0, local=True) as listener:
        if sys.platform == "linux":
            # That leaves it in TIME_WAIT: for a minute, only one who asks by number can have it.
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
        return int(listener.getsockname()[1])


def describe_taken(port: int) -> str | None:
    """If something else listens on this host's `port`, say so, by its name if possible."""
    try:
        listen(port, local=True).close()
        return None
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            return None
    with contextlib.suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) and each.pid:
                name = psutil.Process(each.pid).name()
                return f"Port {port} is taken by process {each.pid} ({name})"
    return f"Port {port} is taken by another program"


def outward_address(sock: socket.socket) -> str | None:
    """Return this end's address, if the other end is on another host."""
    try:
        own, other = (_plain(name[0]) for name in (sock.getsockname(), sock.getpeername()))
    except OSError:  # It has hung up, which whoever reads from it will report.
        return None
    return None if own == other or ipaddress.ip_address(own).is_loopback else own


def enable_keepalive(sock: socket.socket, seconds: float) -> None:
    """Have `sock` fail once the other host has been out of reach for a little over `seconds`.

    Its kernel answers for a process that is only slow, so a wait can do without a timeout.
    """
    seconds = min(seconds, _LONGEST_SILENCE)
    interval = math.ceil(seconds / 60)
    probes = math.ceil(seconds / interval) + 2
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,  # The same, on macOS.
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": probes,
        "TCP_USER_TIMEOUT": 1000 * probes * interval,  # No probe is sent while data is in flight.
    }.items():
        with contextlib.suppress(AttributeError, OSError):  # No system has them all.
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _plain(address: str) -> str:
    """Unwrap an IPv4 address, which a dual-stack listener gives in IPv6's form."""
    return address.removeprefix("::ffff:") if "." in address else address


def _close_inherited() -> None:
    for sock in list(_closed_on_fork):
        sock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
