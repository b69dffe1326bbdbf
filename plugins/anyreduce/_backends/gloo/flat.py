"""Collectives over Gloo, through host memory: some builds of it crash on a GPU tensor.

It waits for Gloo in short turns, so that a timeout, Ctrl-C or close() can end the wait.
"""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.execution import Transfer
from anyreduce._backends.failures import describe_location, disagreement, errors_from
from anyreduce._backends.interface import Backend
from anyreduce._errors import CollectiveError
from anyreduce._log import name_ranks
from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._rendezvous.deadline import Deadline, timeout_of_call
from anyreduce._rendezvous.monitor import PeerMonitor, start_thread
from anyreduce._tensors.arithmetic import combine
from anyreduce._tensors.chunks import chunks, read_chunk, write_chunk
from anyreduce._tensors.conversions import HOST, empty, empty_bytes, from_bytes, reduced, to_bytes

_LONGEST_TEXT = 2000
_CHUNK_BYTES = 4 << 20  # Of a shard. A sharded model has no room for a copy of a whole one.


_BARRIER_TAG, _UNANSWERED_TAG, _CLOSING_TAG = 2**31 - 2, 2**31 - 3, 2**31 - 4
# Gloo's own limit must never end a wait, since its clock runs on while the job is paused.
_SPARE_TIME = timedelta(days=7)
_TURN = timedelta(seconds=POLL_INTERVAL)


class _OnAThread:
    """A send or a receive that can be waited for in turns. Gloo fails one at its first timeout."""

    def __init__(self, work: "dist.Work") -> None:
        _, self.outcome = start_thread(lambda: work.wait(_SPARE_TIME), "anyreduce-transfer")

    def is_completed(self) -> bool:
        return self.outcome.done()

    def wait(self, timeout: timedelta = _TURN) -> None:
        if concurrent.futures.wait([self.outcome], timeout.total_seconds()).done:
            self.outcome.result()


class Gloo(Backend):
    def __init__(
        self, store: "dist.Store", rank: int, names: Sequence[int], timeout: float, address: str
    ) -> None:
        """`address` is where this rank listens, unless the user has named an interface."""
        super().__init__(rank, world_size := len(names), timeout, names)
        self._address = address
        gloo: Any = dist.ProcessGroupGloo
        gloos_timeout = timedelta(seconds=timeout) + _SPARE_TIME
        if not os.environ.get("GLOO_SOCKET_IFNAME"):
            # Left to itself, Gloo listens wherever the host's name points, or fails to look it up.
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=address)]
            options._timeout = gloos_timeout
            self._gloo = gloo(store, rank, world_size, options)
        else:
            self._gloo = gloo(store, rank, world_size, gloos_timeout)
        self._interrupted = self._comparing = False
        # Once this rank is closing: its notices of that, and by global rank those of its peers.
        self._own_notices: list[dist.Work] = []
        self._notices: dict[int, _OnAThread] = {}

    @override
    def monitored_barrier(self) -> None:
        self.queue.drain()
        peers = [peer for peer in range(self.world_size) if peer != self.rank]
        transfers = [self.receive(torch.zeros(1, device=HOST), p, _BARRIER_TAG) for p in peers]
        transfers += [self.send(torch.zeros(1, device=HOST), p, _BARRIER_TAG) for p in peers]
        for transfer in transfers:
            transfer.wait()

    @override
    def new_group(
        self, store: "dist.Store", rank: int, names: Sequence[int], timeout: float
    ) -> Backend:
        place = store, rank, names, timeout, self._address
        # For the timeout alone: a rank outside the new group may have left already.
        return PeerMonitor(self.rank).run(lambda: Gloo(*place), timeout)

    @override
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        with self.guarded(), errors_from("Gloo"):
            work = self._gloo.send([to_bytes(tensor.detach(), HOST)], destination, tag)
        sent = _OnAThread(work)  # At once, since Gloo drops a send whose Work is freed.

        def wait() -> int:
            self._finish(sent, destination)
            return destination

        return self._unwaited_sends.add(sent.outcome, wait)

    @override
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        data = empty_bytes(tensor, HOST)
        with self.guarded(), errors_from("Gloo"):
            if source is None:
                work = self._gloo.recv_anysource([data], tag)
            else:
                work = self._gloo.recv([data], source, tag)

        @functools.cache
        def wait() -> int:
            self._finish(_OnAThread(work), source)
            with torch.inference_mode():
                from_bytes(tensor, data)
            return int(work._source_rank()) if source is None else source

        # Gloo cannot say that a receive is done before it has been waited for.
        return Transfer(lambda: wait.cache_info().currsize > 0, wait)

    def _finish(self, transfer: _OnAThread, peer: int | None) -> None:
        with self.guarded(), errors_from("Gloo"):
            self._wait(transfer, [] if peer is None else [self.names[peer]])

    def _wait(self, work: "dist.Work | _OnAThread", peers: Sequence[int] = ()) -> None:
        timeout = timeout_of_call(self.timeout)
        # Never for ever, since Gloo cannot see a cut link.
        deadline = Deadline(self.timeout if timeout == math.inf else timeout, "over Gloo")

        def check() -> None:
            if self._interrupted or self.closed:
                raise CollectiveError("This group is closed.")
            self.require_usable()  # Another thread may have failed it.
            deadline.check(peers)
            if any(self._notices[peer].is_completed() for peer in self._notices.keys() & peers):
                raise CollectiveError(f"It is never received, since {name_ranks(peers)} has left.")
            if self._comparing:
                self._require_all_ranks()

        _wait_for(self._gloo, work, check)

    def _require_all_ranks(self) -> None:
        """Raise if one has gone. On Windows and macOS, Gloo would wait for it all the same."""
        try:
            self.monitor.check(goodbyes=True)
        except CollectiveError as error:
            self.monitor.report(error)  # The other ranks hear only from rank 0.
            raise

    @override
    def _raise(self, error: BaseException) -> NoReturn:
        from_gloo = isinstance(error, CollectiveError) and error.__cause__ and not self.closed
        if from_gloo and (cause := self.monitor.cause_of_loss(self.monitor.connections.inbox)):
            self.monitor.report(error := cause)
        super()._raise(error)

    @override
    def _announce_closing(self) -> None:
        super()._announce_closing()
        for peer in set(range(self.world_size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):  # It has gone already.
                sent, received = ([empty([1], torch.uint8, HOST)] for _ in range(2))
                self._own_notices.append(self._gloo.send(sent, peer, _CLOSING_TAG))
                notice = self._gloo.recv(received, peer, _CLOSING_TAG)
                self._notices[self.names[peer]] = _OnAThread(notice)

    @override
    def _interrupt(self) -> None:
        super()._interrupt()
        self._interrupted = True

    @override
    def _compare_calls(self, description: str) -> None:
        # Gloo itself returns wrong numbers, with no error, to ranks that disagree.
        self._comparing = True  # Later in a call, a rank that has left may have done its part.
        digests = self._gather_texts(hashlib.sha256(description.encode()).hexdigest(), 16)
        self._comparing = False
        if len(set(digests)) > 1:
            texts = map(self._gather_texts, (description, describe_location()))
            raise disagreement(self.names, *texts)

    def _gather_texts(self, text: str, size: int = _LONGEST_TEXT) -> list[str]:
        data = bytearray(text.encode()[:size].ljust(size))
        parts = self._gather_bytes(torch.frombuffer(data, dtype=torch.uint8))
        return [bytes(part.tolist()).decode(errors="ignore").rstrip() for part in parts]

    @override
    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        tensor.copy_(reduced(tensor, op, HOST, self.world_size, self._reduce_host))

    @override
    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        for start, length in _chunks_of(output):
            sent, received = empty([2, self.world_size, length], output.dtype, HOST)
            for tensor, part in zip(inputs, sent, strict=True):
                read_chunk(tensor, start, part)
            with errors_from("Gloo"):
                data = received.view(torch.uint8), sent.view(torch.uint8)
                self._wait(self._gloo.alltoall_base(*data, [], []))
            combine(received.unbind(), op, out=received[0])
            write_chunk(output, start, received[0])

    @override
    @errors_from("Gloo")
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        sending = self.rank == source
        data = to_bytes(tensor, HOST) if sending else empty_bytes(tensor, HOST)
        self._wait(self._gloo.broadcast(data, source))
        if not sending:
            from_bytes(tensor, data)

    @override
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        for start, length in _chunks_of(tensor):
            read_chunk(tensor, start, own := empty([length], tensor.dtype, HOST))
            parts = self._gather_bytes(own.view(torch.uint8))
            for output, part in zip(outputs, parts, strict=True):
                write_chunk(output, start, part.view(tensor.dtype))

    @override
    @errors_from("Gloo")
    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        sent = torch.cat([to_bytes(tensor, HOST) for tensor in inputs])
        sizes = [tensor.nbytes for tensor in outputs]
        received = empty([sum(sizes)], torch.uint8, HOST)
        self._wait(
            self._gloo.alltoall_base(received, sent, sizes, [each.nbytes for each in inputs])
        )
        for output, part in zip(outputs, received.split(sizes), strict=True):
            from_bytes(output, part)

    @override
    def _barrier(self) -> None:
        pass  # Every rank was heard from as the call began.

    @override
    def _close(self) -> None:
        self.monitor.close()  # First, so that the cause is there when Gloo hangs up.
        # A failure's traceback keeps Gloo alive, and the others would go on waiting.
        waits = [*self._unwaited_sends.copy(), *(each.outcome for each in self._notices.values())]
        if self._failure or waits:
            _disconnect(self._gloo)
            # A thread that leaves Gloo while Python exits would abort the process.
            concurrent.futures.wait(waits, 10 * POLL_INTERVAL)
        del self._gloo

    @errors_from("Gloo")
    def _reduce_host(self, tensor: Tensor, op: "dist.ReduceOp") -> None:
        self._wait(self._gloo.allreduce([tensor], op))

    @errors_from("Gloo")
    def _gather_bytes(self, data: Tensor) -> list[Tensor]:
        parts = [empty_bytes(data, HOST) for _ in range(self.world_size)]
        if data.numel():
            self._wait(self._gloo.allgather([parts], [data]))
        return parts


def _wait_for(gloo: Any, work: "dist.Work | _OnAThread", check: Callable[[], None]) -> None:
    """Wait for `work`. If `check` raises between two turns, give it up."""
    try:
        while not _ends_in_a_turn(work):
            check()
    finally:
        if not work.is_completed():
            _disconnect(gloo)
            if not _ends_in_a_turn(work):  # To free the group would be to wait for it.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
    work.wait()


def _disconnect(gloo: Any) -> None:
    """End all that is under way. Gloo has no abort, but a timeout closes its TCP connections."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            unanswered = gloo.recv([empty([1], torch.uint8, HOST)], peer, _UNANSWERED_TAG)
            unanswered.wait(timedelta(milliseconds=1))


def _ends_in_a_turn(work: "dist.Work | _OnAThread") -> bool:
    with contextlib.suppress(RuntimeError):
        work.wait(_TURN)
    return work.is_completed()


def _chunks_of(shard: Tensor) -> Iterable[tuple[int, int]]:
    """An empty one has none, since the ranks have compared the call already."""
    return chunks(shard.numel(), _CHUNK_BYTES // shard.element_size()) if shard.numel() else ()
