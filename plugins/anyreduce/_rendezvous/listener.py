"""Lets in the ranks that show the job's token, and no one else."""

import contextlib
import hashlib
import hmac
import selectors
import socket
import struct
from typing import NamedTuple

from anyreduce._rendezvous.frames import failure_frame
from anyreduce._rendezvous.sockets import Selector, close_on_fork

_HELLO = struct.Struct("!32sII")
_MOST_STRANGERS = 128
_REFUSAL = (
    "The port that this rank was given belongs to another job.\n"
    "Give each job a MASTER_PORT of its own, and all ranks of one job the same ANYREDUCE_TOKEN."
)


class Peer(NamedTuple):
    rank: int
    world_size: int
    sock: socket.socket


def token_digest(token: str, role: str) -> bytes:
    """Shows knowledge of the token without giving it away, or what the other role must say."""
    return hmac.digest(token.encode(), f"anyreduce 1 {role}".encode(), hashlib.sha256)


def send_hello(sock: socket.socket, token: str, rank: int, world_size: int) -> None:
    sock.sendall(_HELLO.pack(token_digest(token, "guest"), rank, world_size))


class Listener:
    """A listener. It never waits on one connection, so a silent stranger holds no one up."""

    def __init__(self, listener: socket.socket, token: str) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._proof = token_digest(token, "guest")
        self._heard: dict[socket.socket, bytes] = {}
        self._selector = Selector()
        self._selector.register(listener, selectors.EVENT_READ)

    def admit(self, timeout: float) -> list[Peer]:
        """Whoever has shown the token since the last call."""
        ready = {key.fileobj for key, _ in self._selector.select(timeout)}
        guests = [self._hear(sock) for sock in list(self._heard) if sock in ready]
        if self._listener in ready:
            self._accept()
        return [guest for guest in guests if guest]

    def close(self) -> None:
        for sock in (self._listener, *self._heard):
            sock.close()
        self._selector.close()

    def _accept(self) -> None:
        try:
            sock = close_on_fork(self._listener.accept()[0])
        except OSError:  # It has already hung up.
            return
        sock.setblocking(False)
        self._heard[sock] = b""
        self._selector.register(sock, selectors.EVENT_READ)
        if len(self._heard) > _MOST_STRANGERS:
            self._forget(next(iter(self._heard))).close()

    def _hear(self, sock: socket.socket) -> Peer | None:
        try:
            data = sock.recv(_HELLO.size - len(self._heard[sock]))
        except OSError:
            data = b""
        self._heard[sock] += data
        hello = self._heard[sock]
        if data and len(hello) < _HELLO.size:
            return None
        self._forget(sock)
        if data:
            shown, rank, world_size = _HELLO.unpack(hello)
            if hmac.compare_digest(shown, self._proof):
                return Peer(rank, world_size, sock)
            with contextlib.suppress(OSError):
                sock.send(failure_frame(_REFUSAL))
        sock.close()
        return None

    def _forget(self, sock: socket.socket) -> socket.socket:
        self._selector.unregister(sock)
        del self._heard[sock]
        return sock
