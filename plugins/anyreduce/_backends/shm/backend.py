"""Backend "shm": the collectives, as steps over a SharedBuffer."""

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.execution import Transfer
from anyreduce._backends.interface import Backend, BackendContext
from anyreduce._backends.shm.buffer import CURRENT, SharedBuffer, buffer_bytes
from anyreduce._backends.shm.p2p import PointToPoint
from anyreduce._backends.shm.reducing import reduce, schedule, slot_bytes_for
from anyreduce._backends.shm.system import connect_mesh, share_memory
from anyreduce._errors import CollectiveError
from anyreduce._log import descriptor_advice, name_ranks, summarize
from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.deadline import (
    Deadline,
    call_timeout,
    let_threads_see_ctrl_c,
    timeout_of_call,
)
from anyreduce._rendezvous.monitor import PeerMonitor
from anyreduce._rendezvous.rendezvous import Rendezvous, join_rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK
from anyreduce._tensors.arithmetic import combine
from anyreduce._tensors.chunks import (
    chunks,
    copy_of_chunk,
    flat_if_contiguous,
    is_dense,
    write_chunk,
)
from anyreduce._tensors.conversions import HOST

if TYPE_CHECKING:
    from torch.distributed import Store


@contextlib.contextmanager
def explain_os_errors(rendezvous: Rendezvous, fix: str) -> Iterator[None]:
    """Turn a failure to set up shared memory into an error that names the cause."""
    started = time.monotonic()
    try:
        yield
    except OSError as error:
        rendezvous.monitor.raise_if_caused_by_peer(error, started, rendezvous.timeout)
        raise CollectiveError(
            f"Rank {rendezvous.rank} cannot set up shared memory: {summarize(error)}\n"
            + (descriptor_advice(error) or f"If a sandbox forbids it, use {fix}.")
        ) from error


def open_shm(context: BackendContext) -> Backend:
    let_threads_see_ctrl_c()
    with explain_os_errors(context.rendezvous, fix='backend="gloo"'):
        return Shm(context.rendezvous, context.reduction)


class Shm(Backend):
    @classmethod
    def through_store(
        cls,
        store: "Store",
        rank: int,
        names: Sequence[int],
        timeout: float,
        secret: str,
        reduction: str = "cpu",
    ) -> "Shm":
        config = RendezvousConfig.through_store(
            store, rank, len(names), LOOPBACK, secret, timeout, names
        )
        with join_rendezvous(config, timeout) as rendezvous:
            return cls(rendezvous, reduction)

    def __init__(self, rendezvous: Rendezvous, reduction: str) -> None:
        rank, world_size, names = rendezvous.rank, rendezvous.world_size, rendezvous.monitor.names
        super().__init__(rank, world_size, rendezvous.timeout, names)
        self._token, self._reduction = rendezvous.token, reduction
        self._schedule = schedule(reduction, world_size)
        self.chunk_bytes = slot_bytes_for(self._schedule)
        with contextlib.ExitStack() as on_failure:
            signals = connect_mesh(rendezvous, on_failure)
            self._p2p = PointToPoint(rank, names, connect_mesh(rendezvous, on_failure))
            lanes = 1 + len(self._schedule.rounds)  # The ranks' values, and each round's results.
            size = buffer_bytes(world_size, lanes, self.chunk_bytes)
            memory = share_memory(rendezvous, signals, size)
            rendezvous.gather()  # On Windows the memory goes when the last rank that has it exits.
            on_failure.pop_all()
        self._mesh = PeerMonitor(rank, names)
        for peer, sock in signals.items():
            self._mesh.connections.add(peer, sock)
        self._buffer = SharedBuffer(self._mesh, self.queue, memory, self.chunk_bytes)

    @override
    def new_group(self, store: "Store", rank: int, names: Sequence[int], timeout: float) -> Backend:
        place = store, rank, names, timeout, self._token, self._reduction
        return self._mesh.run(lambda: self.through_store(*place), timeout)

    @override
    def monitor_calls(self) -> None:
        pass  # Every step compares the calls, and sees a lost rank.

    @override
    def untimed_barrier(self) -> Callable[[], object]:
        return call_timeout(math.inf)(self.barrier)

    @override
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        with self.guarded():
            sent = self._p2p.send(tensor, destination, tag)
            return self._unwaited_sends.add(sent, self._waiter(sent, [destination]))

    @override
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        with self.guarded():
            received = self._p2p.receive(tensor, source, tag)
            return Transfer(received.done, self._waiter(received, self._p2p.senders(source)))

    def _waiter(
        self, future: "concurrent.futures.Future[int]", peers: Sequence[int]
    ) -> Callable[[], int]:
        @self.guarded()
        def wait() -> int:
            deadline = Deadline(timeout_of_call(self.timeout), "in send or recv")
            while not concurrent.futures.wait([future], POLL_INTERVAL).done:
                self._mesh.check(late=name_ranks(self._mesh.named(peers)) if peers else "")
                deadline.check(self._mesh.named(peers))
            if error := future.exception():
                self._mesh.check()  # The peer may have left because of a third rank.
                raise self._mesh.cause_of_loss(peers) or error
            return future.result()

        return wait

    @override
    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        reduce(self._buffer, self._schedule, tensor, op, keep=True)

    @override
    def _reduce(self, tensor: Tensor, op: str, keep: bool) -> None:
        reduce(self._buffer, self._schedule, tensor, op, keep=keep)

    @override
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        buffer = self._buffer
        for start, _ in chunks(tensor.numel(), self.chunk_bytes // tensor.element_size()):
            slot = buffer.slots(CURRENT, tensor.dtype)[source]
            if self.rank == source:
                buffer.put(tensor, start, slot)
            buffer.step()
            if self.rank != source:
                buffer.take(tensor, start, slot)

    @override
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        """A rank reads its own shard in place."""
        buffer = self._buffer
        tensor, outputs = flat_if_contiguous(tensor), list(map(flat_if_contiguous, outputs))
        senders = list(range(buffer.world_size))
        if (own := outputs[buffer.rank]).shape == tensor.shape and own.device == tensor.device:
            senders.remove(buffer.rank)
            own.copy_(tensor)  # Nothing to do for FSDP2, whose input is its place in the output.
        with buffer.duplex(tensor):
            for start, _ in chunks(tensor.numel(), buffer.slot_bytes // tensor.element_size()):
                slots = buffer.slots(CURRENT, tensor.dtype)
                buffer.put(tensor, start, slots[buffer.rank])
                buffer.step()
                for sender in senders:
                    buffer.take(outputs[sender], start, slots[sender])

    @override
    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        """Each rank sums its own shard, where its output is unless the reduction is "cpu"."""
        buffer = self._buffer
        output, inputs = flat_if_contiguous(output), list(map(flat_if_contiguous, inputs))
        rank, ranks, own = buffer.rank, buffer.world_size, inputs[buffer.rank]
        place = HOST if self._schedule.on_host else output.device
        room = buffer.slot_bytes // output.element_size() // max(ranks - 1, 1)
        reads_in_place = is_dense(own) and own.device == place
        # A sum may overwrite only those parts that its first addition has read.
        overwrites = rank > 1 and output.data_ptr() == own.data_ptr()
        writes_in_place = is_dense(output) and output.device == place and not overwrites
        alike = all(is_dense(tensor) and tensor.device == own.device for tensor in inputs)

        with buffer.duplex(own) if alike else contextlib.nullcontext():
            for start, length in chunks(output.numel(), room):
                # A slot has a place for each other rank, starting with the next after its owner.
                slots = buffer.slots(CURRENT, output.dtype)
                for index in range(ranks - 1):
                    sent = slots[rank][index * room :][:length]
                    buffer.put(inputs[(rank + 1 + index) % ranks], start, sent)
                buffer.step()
                parts = [
                    buffer.fetch(slot[(rank - sender - 1) % ranks * room :][:length], place)
                    for sender, slot in enumerate(slots)
                    if sender != rank
                ]
                if reads_in_place:
                    parts.insert(rank, own[start : start + length])
                else:
                    parts.insert(rank, copy_of_chunk(own, start, length, place))
                if writes_in_place:
                    combine(parts, op, out=output[start : start + length])
                else:
                    combine(parts, op, out=(total := torch.empty_like(parts[0])))
                    write_chunk(output, start, total)

    @override
    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        buffer, dtype = self._buffer, inputs[0].dtype
        room = self.chunk_bytes // dtype.itemsize // self.world_size
        for start, length in chunks(longest, room):
            slots = buffer.slots(CURRENT, dtype)
            for rank, tensor in enumerate(inputs):
                buffer.put(tensor, start, slots[self.rank][rank * room :][:length])
            buffer.step()
            for output, slot in zip(outputs, slots, strict=True):
                buffer.take(output, start, slot[self.rank * room :][:length])

    @override
    def _barrier(self) -> None:
        self._buffer.step()

    @override
    def _compare_calls(self, description: str) -> None:
        self._buffer.begin(description, timeout_of_call(self.timeout))

    @override
    def _first_wait(self) -> float:
        return self._buffer.first_wait

    @override
    def _leave_callers_streams(self) -> None:
        if not self.closed:
            self._buffer.leave_streams()

    @override
    def _announce_closing(self) -> None:
        self._close_mesh()
        self._p2p.read_everything()

    @override
    def _report(self, error: BaseException) -> None:
        self._mesh.report(error)

    @override
    def _interrupt(self) -> None:
        self._close_mesh()

    @override
    def _close(self) -> None:
        self._close_mesh()
        self._p2p.close()
        self._buffer.close()

    def _close_mesh(self) -> None:
        self._mesh.cause_of_leaving = self.monitor.cause_of_leaving
        self._mesh.close()
