"""send and recv for shm. They finish in any order, so they stay out of the shared buffer.

They have sockets of their own, and threads that start only when first needed: a transfer must go
on while its rank is in a collective.
"""

import collections
import contextlib
import dataclasses
import itertools
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from anyreduce._errors import CollectiveError
from anyreduce._log import name_ranks
from anyreduce._tensors.chunks import read_chunk, write_chunk
from anyreduce._tensors.descriptions import describe

T = TypeVar("T")

_HEADER = struct.Struct("!qQ48s")  # Tag, bytes to follow, and what they are.
_CHUNK_BYTES = 1 << 18


@dataclasses.dataclass(eq=False)
class _Request:
    tensor: Tensor
    contents: str
    tag: int
    number: int = dataclasses.field(default_factory=itertools.count().__next__)
    future: "Future[int]" = dataclasses.field(default_factory=Future)


class _Message(NamedTuple):
    sender: int
    tag: int
    contents: str
    chunks: Iterable[bytearray]


class _Queues(dict[int, collections.deque[T]]):
    """A queue for each tag. None is kept empty, so a tag is in here if it has an entry."""

    def put(self, tag: int, entry: T) -> None:
        self.setdefault(tag, collections.deque()).append(entry)

    def take(self, tag: int) -> T:
        entry = self[tag].popleft()
        if not self[tag]:
            del self[tag]
        return entry


class PointToPoint:
    def __init__(self, rank: int, names: Sequence[int], sockets: dict[int, socket.socket]) -> None:
        self._rank, self._names, self._sockets = rank, names, sockets
        self._changed = threading.Condition()
        self._threads: dict[tuple[str, int], threading.Thread] = {}
        self._send_queues = {peer: queue.SimpleQueue[_Request | None]() for peer in sockets}
        self._expected = {source: _Queues[_Request]() for source in (*sockets, None)}
        # Read ahead, to reach one with another tag.
        self._unexpected = {peer: _Queues[_Message]() for peer in sockets}
        self._disconnected: set[int] = set()
        self._reads_everything = False

    def senders(self, source: int | None) -> list[int]:
        """A `source` of None is any peer."""
        return list(self._sockets) if source is None else [source]

    def send(self, tensor: Tensor, peer: int, tag: int) -> "Future[int]":
        request = _Request(tensor, describe(tensor), tag)
        self._send_queues[peer].put(request)
        self._start(self._write_to, peer)
        return request.future

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> "Future[int]":
        request = _Request(tensor, describe(tensor), tag)
        with self._changed:
            for peer in self.senders(source):
                if tag in self._unexpected[peer]:
                    self._deliver(self._unexpected[peer].take(tag), request)
                    return request.future
            self._expected[source].put(tag, request)
            self._fail_unanswerable(source)
            self._changed.notify_all()
        for peer in self.senders(source):
            self._start(self._read_from, peer)
        return request.future

    def read_everything(self) -> None:
        """Let the peers' sends end, though this rank will never ask for them."""
        self._wake_readers()
        for peer in self._sockets:
            self._start(self._read_from, peer)

    def close(self) -> None:
        self._wake_readers()
        for peer, sock in self._sockets.items():
            self._send_queues[peer].put(None)
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
        for thread in self._threads.values():
            thread.join()

    def _wake_readers(self) -> None:
        with self._changed:
            self._reads_everything = True
            self._changed.notify_all()

    def _start(self, work: Callable[[int], None], peer: int) -> None:
        with self._changed:
            if (key := (work.__name__, peer)) not in self._threads:
                self._threads[key] = threading.Thread(target=work, args=(peer,), daemon=True)
                self._threads[key].start()

    @torch.inference_mode()
    def _write_to(self, peer: int) -> None:
        sock, chunk = self._sockets[peer], bytearray(_CHUNK_BYTES)
        while request := self._send_queues[peer].get():
            tensor = request.tensor
            try:
                sock.sendall(_HEADER.pack(request.tag, tensor.nbytes, request.contents.encode()))
                for offset in range(0, tensor.nbytes, _CHUNK_BYTES):
                    buffer = torch.frombuffer(chunk, dtype=tensor.dtype)
                    read_chunk(tensor, offset // tensor.element_size(), buffer)
                    sock.sendall(memoryview(chunk)[: tensor.nbytes - offset])
            except Exception as error:
                lost = isinstance(error, OSError)
                request.future.set_exception(self._lost(peer) if lost else error)
            else:
                request.future.set_result(peer)

    def _read_from(self, peer: int) -> None:
        with contextlib.suppress(OSError):
            while self._read_message(peer):
                pass
        with self._changed:
            self._disconnected.add(peer)
            self._fail_unanswerable(peer)
            self._fail_unanswerable(None)

    def _read_message(self, peer: int) -> bool:
        """Read one message from `peer`, and return whether it is safe to read another."""
        tag, size, contents = _HEADER.unpack(self._read(peer, _HEADER.size))
        message = _Message(
            peer, tag, contents.rstrip(b"\0").decode(), self._read_chunks(peer, size)
        )
        with self._changed:
            # Until it is asked for, a message stays with its sender and takes no memory here.
            self._changed.wait_for(
                lambda: self._reads_everything or self._expected[peer] or self._expected[None]
            )
            request = self._claim(message)
        if request is None:
            message = message._replace(chunks=list(message.chunks))
            with self._changed:
                if (request := self._claim(message)) is None:
                    self._unexpected[peer].put(tag, message)
                    return True
        self._deliver(message, request)
        return request.future.exception() is None

    def _claim(self, message: _Message) -> _Request | None:
        """Take the earliest request that `message` answers."""
        tag, candidates = message.tag, (self._expected[message.sender], self._expected[None])
        if waiting := [queues for queues in candidates if tag in queues]:
            return min(waiting, key=lambda queues: queues[tag][0].number).take(tag)
        return None

    @torch.inference_mode()
    def _deliver(self, message: _Message, request: _Request) -> None:
        try:
            if message.contents != request.contents:
                raise CollectiveError(
                    f"The ranks disagree in send and recv: rank {self._names[message.sender]} "
                    f"sends {message.contents}, but rank {self._names[self._rank]} expects "
                    f"{request.contents}."
                )
            start = 0
            for chunk in message.chunks:
                buffer = torch.frombuffer(chunk, dtype=request.tensor.dtype)
                write_chunk(request.tensor, start, buffer)
                start += len(buffer)
        except Exception as error:
            lost = isinstance(error, OSError)
            request.future.set_exception(self._lost(message.sender) if lost else error)
        else:
            request.future.set_result(message.sender)

    def _fail_unanswerable(self, source: int | None) -> None:
        if self._disconnected.issuperset(self.senders(source)):
            for request in itertools.chain(*self._expected[source].values()):
                request.future.set_exception(self._lost(source))
            self._expected[source].clear()

    def _lost(self, source: int | None) -> CollectiveError:
        lost = name_ranks(self._names[peer] for peer in self.senders(source))
        return CollectiveError(
            f"Lost {lost} in send or recv: it has died or left the group.\n"
            "Look for the cause in its own output."
        )

    def _read_chunks(self, peer: int, size: int) -> Iterator[bytearray]:
        for offset in range(0, size, _CHUNK_BYTES):
            yield self._read(peer, min(_CHUNK_BYTES, size - offset))

    def _read(self, peer: int, size: int) -> bytearray:
        data = bytearray(size)
        unfilled = memoryview(data)
        while unfilled:
            if not (received := self._sockets[peer].recv_into(unfilled)):
                raise ConnectionResetError
            unfilled = unfilled[received:]
        return data
