"""send and recv for shm. They finish in any order, so they stay out of the shared buffer.

They have sockets of their own, and threads that start only when first needed: a transfer must go
on while its rank is in a collective.
"""

import contextlib
import dataclasses
import queue
import socket
import struct
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from anyreduce._backends.chunks import read_chunk, write_chunk
from anyreduce._backends.descriptions import describe
from anyreduce._errors import CollectiveError
from anyreduce._log import name_ranks

_HEADER = struct.Struct("!qQ48s")  # Tag, bytes to follow, and what they are.
_CHUNK_BYTES = 1 << 18


@dataclasses.dataclass(eq=False)
class _Request:
    tensor: Tensor
    contents: str
    peers: Collection[int]
    tag: int
    future: "Future[int]" = dataclasses.field(default_factory=Future)


class _Message(NamedTuple):
    sender: int
    tag: int
    contents: str
    chunks: Iterable[bytearray]

    def matches(self, request: _Request) -> bool:
        return self.sender in request.peers and self.tag == request.tag


class PointToPoint:
    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank, self._sockets = rank, sockets
        self._changed = threading.Condition()
        self._threads: dict[tuple[str, int], threading.Thread] = {}
        self._send_queues = {peer: queue.SimpleQueue[_Request | None]() for peer in sockets}
        self._expected: list[_Request] = []
        self._unexpected: list[_Message] = []  # Read ahead, to reach one with another tag.
        self._disconnected: set[int] = set()
        self._closed = False

    def send(self, tensor: Tensor, peer: int, tag: int) -> "Future[int]":
        request = _Request(tensor, describe(tensor), [peer], tag)
        self._send_queues[peer].put(request)
        self._start(self._write_to, peer)
        return request.future

    def receive(self, tensor: Tensor, peers: Collection[int], tag: int) -> "Future[int]":
        request = _Request(tensor, describe(tensor), peers, tag)
        with self._changed:
            for position, message in enumerate(self._unexpected):
                if message.matches(request):
                    self._deliver(self._unexpected.pop(position), request)
                    return request.future
            self._expected.append(request)
            self._fail_unanswerable()
            self._changed.notify_all()
        for peer in peers:
            self._start(self._read_from, peer)
        return request.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for peer, sock in self._sockets.items():
            self._send_queues[peer].put(None)
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
        for thread in self._threads.values():
            thread.join()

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
                request.future.set_exception(_lost([peer]) if isinstance(error, OSError) else error)
            else:
                request.future.set_result(peer)

    def _read_from(self, peer: int) -> None:
        with contextlib.suppress(OSError):
            while self._read_message(peer):
                pass
        with self._changed:
            self._disconnected.add(peer)
            self._fail_unanswerable()

    def _read_message(self, peer: int) -> bool:
        """Read one message from `peer`, and return whether it is safe to read another."""
        tag, size, contents = _HEADER.unpack(self._read(peer, _HEADER.size))
        message = _Message(
            peer, tag, contents.rstrip(b"\0").decode(), self._read_chunks(peer, size)
        )
        with self._changed:
            # Until it is asked for, a message stays with its sender and takes no memory here.
            self._changed.wait_for(
                lambda: self._closed or any(peer in request.peers for request in self._expected)
            )
            request = self._claim(message)
        if request is None:
            message = message._replace(chunks=list(message.chunks))
            with self._changed:
                if (request := self._claim(message)) is None:
                    self._unexpected.append(message)
                    return True
        self._deliver(message, request)
        return request.future.exception() is None

    def _claim(self, message: _Message) -> _Request | None:
        request = next(filter(message.matches, self._expected), None)
        if request:
            self._expected.remove(request)
        return request

    @torch.inference_mode()
    def _deliver(self, message: _Message, request: _Request) -> None:
        try:
            if message.contents != request.contents:
                raise CollectiveError(
                    f"The ranks disagree in send and recv: rank {message.sender} sends "
                    f"{message.contents}, but rank {self._rank} expects {request.contents}."
                )
            start = 0
            for chunk in message.chunks:
                buffer = torch.frombuffer(chunk, dtype=request.tensor.dtype)
                write_chunk(request.tensor, start, buffer)
                start += len(buffer)
        except Exception as error:
            lost = isinstance(error, OSError)
            request.future.set_exception(_lost([message.sender]) if lost else error)
        else:
            request.future.set_result(message.sender)

    def _fail_unanswerable(self) -> None:
        for request in list(self._expected):
            if self._disconnected.issuperset(request.peers):
                self._expected.remove(request)
                request.future.set_exception(_lost(request.peers))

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


def _lost(peers: Collection[int]) -> CollectiveError:
    return CollectiveError(
        f"Lost {name_ranks(peers)} in send or recv: it has died or left the group.\n"
        "Look for the cause in its own output."
    )
