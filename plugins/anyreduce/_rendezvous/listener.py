"""Accepts connections from ranks that have the job's token, and from no one else."""

import contextlib
import hashlib
import hmac
import selectors
import socket
import struct
from typing import NamedTuple

from anyreduce._errors import CollectiveError
from anyreduce._log import descriptor_advice
from anyreduce._rendezvous.connections import failure_frame
from anyreduce._rendezvous.sockets import Selector, close_on_fork

_HELLO = struct.Struct("!32sII")
_MOST_UNVERIFIED = 128
SAME_TOKEN = "Ranks that differ in user, home folder or host all need the same ANYREDUCE_TOKEN."
_REFUSAL = (
    "The port that this rank was given belongs to another job, or rank 0 has another token.\n"
    f"Give each job a MASTER_PORT of its own. {SAME_TOKEN}"
)


class Peer(NamedTuple):
    rank: int
    world_size: int
    sock: socket.socket


def token_digest(token: str, role: str) -> bytes:
    """Prove knowledge of the token, without revealing it or the other role's digest."""
    return hmac.digest(token.encode(), f"anyreduce 1 {role}".encode(), hashlib.sha256)


def send_hello(sock: socket.socket, token: str, rank: int, world_size: int) -> None:
    sock.sendall(_HELLO.pack(token_digest(token, "client"), rank, world_size))


class Listener:
    """A listening socket that never blocks on one connection, so a silent one delays no other."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        listener.setblocking(False)
        self._listener, self.has_refused = listener, False
        self._digest = token_digest(token, "client")
        self._hellos: dict[socket.socket, bytes] = {}
        self._selector = Selector()
        self._selector.register(listener, selectors.EVENT_READ)

    def accept(self, timeout: float) -> list[Peer]:
        """Return the peers that have shown the token since the last call."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        peers = [self._read_hello(sock) for sock in list(self._hellos) if sock in ready]
        if self._listener in ready:
            self._accept_socket()
        return [peer for peer in peers if peer]

    def close(self) -> None:
        for sock in (self._listener, *self._hellos):
            sock.close()
        self._selector.close()

    def _accept_socket(self) -> None:
        try:
            sock = close_on_fork(self._listener.accept()[0])
        except OSError as error:
            if descriptor_advice(error):
                raise
            return  # The peer has already closed it.
        sock.setblocking(False)
        self._hellos[sock] = b""
        self._selector.register(sock, selectors.EVENT_READ)
        if len(self._hellos) > _MOST_UNVERIFIED:
            self._forget(next(iter(self._hellos))).close()

    def _read_hello(self, sock: socket.socket) -> Peer | None:
        try:
            data = sock.recv(_HELLO.size - len(self._hellos[sock]))
        except OSError:
            data = b""
        self._hellos[sock] += data
        hello = self._hellos[sock]
        if data and len(hello) < _HELLO.size:
            return None
        self._forget(sock)
        if data:
            shown, rank, world_size = _HELLO.unpack(hello)
            if hmac.compare_digest(shown, self._digest):
                return Peer(rank, world_size, sock)
            self.has_refused = True
            with contextlib.suppress(OSError):
                sock.send(failure_frame(CollectiveError(_REFUSAL)))
        sock.close()
        return None

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._hellos[sock]
        return sock
