"""One rank's sockets to its peers. A message is a frame: its kind, its length, and its bytes."""

import collections
import contextlib
import functools
import os
import select
import selectors
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator

from anyreduce._errors import CollectiveError, is_timeout, timeout_error
from anyreduce._rendezvous.sockets import UNREACHABLE, Selector

# Where ranks outnumber cores, the one that is waited for may need this very core.
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))
# At close(), for what a peer is just sending.
_LINGER = 0.1
# A wait up to this long needs no Deadline, and so takes the GIL less often.
_BRIEF_MILLISECONDS = 10


MESSAGE, FAILURE, GOODBYE = 1, 2, 3
LARGEST_PAYLOAD = 16 << 20
_HEADER = struct.Struct("!BI")
_TIMEOUT = b"\0"  # Before the text of a failure that is one.


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def failure_frame(cause: CollectiveError | None, kind: int = FAILURE) -> bytes:
    text = str(cause or "").encode(errors="replace")
    return frame(kind, _TIMEOUT + text if cause and is_timeout(cause) else text)


def failure_in(payload: bytes) -> CollectiveError:
    text = payload.removeprefix(_TIMEOUT).decode(errors="replace")
    return timeout_error(text) if payload.startswith(_TIMEOUT) else CollectiveError(text)


def not_anyreduce(peer: int) -> CollectiveError:
    return CollectiveError(
        f"What answers at the address of rank {peer} is not anyreduce.\n"
        "Give this job a MASTER_PORT that no other program uses."
    )


def take_frames(received: bytearray, peer: int) -> Iterator[tuple[int, bytes]]:
    """Remove each whole frame from the front. One that is too long is refused by its header."""
    while len(received) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(received)
        if kind not in (MESSAGE, FAILURE, GOODBYE) or length > LARGEST_PAYLOAD:
            raise not_anyreduce(peer)
        end = _HEADER.size + length
        if len(received) < end:
            return
        payload = bytes(received[_HEADER.size : end])
        del received[:end]
        yield kind, payload


class Connections:
    """The sockets under a PeerMonitor, which decides what these records mean.

    Attributes:
        inbox: Each peer's unread messages.
        closed_at: When each peer's connection ended.
        said_goodbye: The peers that left on purpose, each with the error that made it, if any.
        failure: The first failure that a peer has reported, or that the network has shown.
    """

    def __init__(self) -> None:
        self.inbox: dict[int, collections.deque[bytes]] = {}
        self.closed_at: dict[int, float] = {}
        self.said_goodbye: dict[int, CollectiveError | None] = {}
        self.failure: CollectiveError | None = None
        self._over_tcp = False
        self._sockets: dict[int, socket.socket] = {}
        self._is_readable: dict[int, Callable[[int], object]] = {}
        self._partial: dict[int, bytearray] = {}
        self._selector = Selector()

    def add(self, peer: int, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sockets[peer] = sock
        self._over_tcp |= sock.family in (socket.AF_INET, socket.AF_INET6)
        self._is_readable[peer] = _readiness_test(sock)
        self._partial[peer] = bytearray()
        self.inbox[peer] = collections.deque()
        self._selector.register(sock, selectors.EVENT_READ, peer)

    def send(self, framed: bytes, peers: Collection[int] = ()) -> None:
        """Send a frame to `peers`, or by default to all."""
        for peer in peers or self._sockets:
            try:
                self._sockets[peer].sendall(framed)
            except OSError:  # The reading side knows more: a dying peer may have said why.
                continue

    def read_before_sending(self) -> None:
        """Save a closed peer's last words. Its reset, in answer to more, has Windows drop them."""
        if self._over_tcp:
            self.read(0)

    def read(self, timeout: float) -> None:
        """Record whatever has arrived, or first arrives within `timeout`."""
        if len(self.closed_at) == len(self._sockets):
            return  # Windows cannot select() on nothing.
        for key, _ in self._selector.select(timeout):
            peer = key.data
            try:
                data = self._sockets[peer].recv(65536)
            except OSError as error:
                data = b""
                if error.errno in UNREACHABLE and self.failure is None:
                    self.failure = CollectiveError(
                        f"Lost rank {peer}: its host has stopped answering.\n"
                        "Check that host, and the network between it and rank 0's."
                    )
            if data:
                self._record(peer, data)
            else:
                self.closed_at[peer] = time.monotonic()
                self._selector.unregister(key.fileobj)

    def expect(self, framed: bytes, message: bytes, spin: float) -> bool:
        """Wait briefly for every peer to send `message`, whose frame is `framed`.

        It busy-waits for `spin` seconds, since waking from a sleep takes longer than a small
        collective. If a peer is late or sends anything else, this returns False, and what has
        arrived is in the inbox.
        """
        deadline, heard = time.perf_counter() + spin, []
        for peer, sock in self._sockets.items():
            if (inbox := self.inbox[peer]) and inbox[0] == message:
                inbox.popleft()
            elif inbox or self._partial[peer]:
                break
            elif framed != (
                data := _receive_by(deadline, sock, self._is_readable[peer], len(framed))
            ):
                self._record(peer, data)
                break
            heard.append(peer)
        else:
            return True
        for peer in heard:
            self.inbox[peer].appendleft(message)
        return False

    def close(self, cause: CollectiveError | None) -> None:
        """Shut down and drain first: with unread data, closing would reset the connection."""
        self.send(failure_frame(cause, GOODBYE))
        if self._over_tcp:
            for sock in self._sockets.values():
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _LINGER
            while self.closed_at.keys() != self._sockets.keys() and time.monotonic() < deadline:
                with contextlib.suppress(CollectiveError):  # It need not be one of ours.
                    self.read(_LINGER / 4)
        for sock in self._sockets.values():
            sock.close()
        self._selector.close()

    def _record(self, peer: int, data: bytes) -> None:
        self._partial[peer] += data
        for kind, payload in take_frames(self._partial[peer], peer):
            if kind == MESSAGE:
                self.inbox[peer].append(payload)
            elif kind == GOODBYE:
                self.said_goodbye[peer] = failure_in(payload) if payload else None
            elif self.failure is None:
                self.failure = failure_in(payload)


def _readiness_test(sock: socket.socket) -> Callable[[int], object]:
    """Return a test that waits up to so many milliseconds."""
    if not hasattr(select, "poll"):
        return lambda milliseconds: select.select([sock], [], [], milliseconds / 1000)[0]
    poller = select.poll()  # select() cannot take a descriptor above 1023.
    poller.register(sock, select.POLLIN)
    return poller.poll


def _receive_by(
    deadline: float, sock: socket.socket, is_readable: Callable[[int], object], size: int
) -> bytes:
    """Return up to `size` bytes, or none if they are late or the connection has ended."""
    while time.perf_counter() < deadline:
        if is_readable(0):
            break
        _yield_core()
    else:
        if not is_readable(_BRIEF_MILLISECONDS):
            return b""
    try:
        return sock.recv(size)
    except OSError:
        return b""
