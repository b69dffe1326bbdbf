"""Short messages between ranks, with every way in which a peer can fail turned into an error."""

import collections
import selectors
import socket
import time
from collections.abc import Callable, Collection

from anyreduce._errors import CollectiveError
from anyreduce._log import LOOK_IN_ITS_OUTPUT, name_ranks, summarize
from anyreduce._rendezvous.deadline import POLL_INTERVAL, Deadline
from anyreduce._rendezvous.frames import (
    GOODBYE,
    MESSAGE,
    NotAFrame,
    failure_frame,
    frame,
    take_frames,
)
from anyreduce._rendezvous.sockets import UNANSWERED, Selector
from anyreduce._rendezvous.spinning import readiness, receive_by

# A peer may finish its last operation and exit while another's signal is still on its way here.
_GRACE = 0.3


def blame(rank: int, error: BaseException) -> str:
    if isinstance(error, CollectiveError):  # It names the rank at fault, which may be another.
        return str(error)
    return f"The group failed on rank {rank}, with {summarize(error)}"


def not_anyreduce(peer: int) -> CollectiveError:
    return CollectiveError(
        f"What answers at the address of rank {peer} is not anyreduce.\n"
        "Give this job a MASTER_PORT that no other program uses."
    )


class Connections:
    """One rank's connections to its peers. `exchange` stays awake for `spin` seconds."""

    def __init__(self, rank: int, spin: float = 0.0) -> None:
        self._rank, self._spin = rank, spin
        self._is_readable: dict[int, Callable[[], object]] = {}
        self._sockets: dict[int, socket.socket] = {}
        self._selector = Selector()
        self._partial: dict[int, bytearray] = {}
        self._inbox: dict[int, collections.deque[bytes]] = {}
        self._gone_since: dict[int, float] = {}
        self._said_goodbye: set[int] = set()
        self._reported: str | None = None

    @property
    def peers(self) -> Collection[int]:
        return self._sockets.keys()

    def add(self, peer: int, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sockets[peer] = sock
        self._is_readable[peer] = readiness(sock)
        self._partial[peer] = bytearray()
        self._inbox[peer] = collections.deque()
        self._selector.register(sock, selectors.EVENT_READ, peer)

    def send(self, message: bytes, peers: Collection[int] | None = None) -> None:
        self._send(frame(MESSAGE, message), self.peers if peers is None else peers)

    def receive(self, deadline: Deadline, blame: Collection[int] = ()) -> dict[int, bytes]:
        """The next message of every peer. `blame` names who is late, if it is not the peers."""
        while waiting := [peer for peer, inbox in self._inbox.items() if not inbox]:
            self._raise_if_hopeless(waiting)
            deadline.check(blame or waiting)
            self._read(POLL_INTERVAL)
        return {peer: inbox.popleft() for peer, inbox in self._inbox.items()}

    def exchange(self, text: str, timeout: float) -> dict[int, str] | None:
        """Tell every peer `text`, and hear theirs. Returns what each rank said, if they differ."""
        message = text.encode()
        framed = frame(MESSAGE, message)
        self._send(framed, self._sockets)
        if self._spin and self._hear_promptly(framed, message):
            return None
        heard = self.receive(Deadline(timeout, f"in {text}"))
        if all(other == message for other in heard.values()):
            return None
        return {self._rank: text} | {peer: other.decode() for peer, other in heard.items()}

    def check(self, *, deaths: bool = True) -> None:
        """Raise if a peer has reported a failure or, with `deaths`, has died. Does not wait."""
        self._read(0)
        if deaths or self._reported is not None:
            self._raise_if_hopeless(())

    def report(self, error: BaseException) -> None:
        """Pass on the first cause, or the peers would blame this rank when it exits."""
        self._send(failure_frame(blame(self._rank, error)), self.peers)

    def close(self) -> None:
        self._send(frame(GOODBYE), self.peers)
        for sock in self._sockets.values():
            sock.close()
        self._selector.close()

    def _send(self, framed: bytes, peers: Collection[int]) -> None:
        for peer in peers:
            try:
                self._sockets[peer].sendall(framed)
            except OSError:  # The reading side knows more: a dying peer may have said why.
                continue

    def _hear_promptly(self, framed: bytes, message: bytes) -> bool:
        """The usual case, with no sleep to wake from. Anything else is left for `receive`."""
        deadline, heard = time.perf_counter() + self._spin, []
        for peer, sock in self._sockets.items():
            if self._inbox[peer] or self._partial[peer]:
                break
            data = receive_by(deadline, sock, self._is_readable[peer], len(framed))
            if data != framed:
                self._partial[peer] += data
                self._unpack(peer)
                break
            heard.append(peer)
        else:
            return True
        for peer in heard:
            self._inbox[peer].append(message)
        return False

    def _read(self, timeout: float) -> None:
        if len(self._gone_since) == len(self._sockets):
            return  # Windows cannot select() on nothing.
        for key, _ in self._selector.select(timeout):
            peer = key.data
            try:
                data = self._sockets[peer].recv(65536)
            except OSError as error:
                data = b""
                if error.errno in UNANSWERED and self._reported is None:
                    self._reported = (
                        f"Lost rank {peer}: its host has stopped answering.\n"
                        "Check that host, and the network between it and rank 0's."
                    )
            if data:
                self._partial[peer] += data
                self._unpack(peer)
            else:
                self._gone_since[peer] = time.monotonic()
                self._selector.unregister(key.fileobj)

    def _unpack(self, peer: int) -> None:
        try:
            for kind, payload in take_frames(self._partial[peer]):
                if kind == MESSAGE:
                    self._inbox[peer].append(payload)
                elif kind == GOODBYE:
                    self._said_goodbye.add(peer)
                elif self._reported is None:
                    self._reported = payload.decode(errors="replace")
        except NotAFrame:
            raise not_anyreduce(peer) from None

    def _raise_if_hopeless(self, waiting: Collection[int]) -> None:
        if self._reported is not None:
            raise CollectiveError(self._reported)
        if not self._gone_since:
            return
        dead = self._gone_since.keys() - self._said_goodbye
        now = time.monotonic()
        if any(peer in waiting or now - self._gone_since[peer] > _GRACE for peer in dead):
            raise CollectiveError(
                f"Lost {name_ranks(dead)}: the process has died or was killed.\n"
                + LOOK_IN_ITS_OUTPUT
            )
        if left := self._said_goodbye.intersection(waiting):
            raise CollectiveError(
                f"Lost {name_ranks(left)}: it left the group while others still needed it.\n"
                "Look for an error in its own output, or for a step that only some ranks take."
            )
