"""Backend "shm": the collectives, as steps over the buffer."""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.arithmetic import combine
from anyreduce._backends.base import Transfer, Transport
from anyreduce._backends.shm.buffer import CURRENT, SLOT_BYTES, SharedBuffer, buffer_bytes
from anyreduce._backends.shm.chunks import chunks, write_chunk
from anyreduce._backends.shm.mesh import connect_mesh
from anyreduce._backends.shm.p2p import PointToPoint
from anyreduce._backends.shm.reducing import lanes_for, reduce
from anyreduce._backends.shm.schedules import Schedule, schedule
from anyreduce._backends.shm.system import share_memory
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.connections import Connections
from anyreduce._rendezvous.deadline import POLL_INTERVAL, Deadline
from anyreduce._rendezvous.rendezvous import Rendezvous, join_rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK

if TYPE_CHECKING:
    from torch.distributed import Store

# How long a rank that waits stays awake.
_SPIN = 1e-3


class Shm(Transport):
    @classmethod
    def open(
        cls, rendezvous: Rendezvous, reduction: str = "cpu", names: Sequence[int] = ()
    ) -> "Shm":
        """Errors call the ranks by `names`, where these are some of a larger group."""
        world_size = rendezvous.world_size
        sums = schedule(reduction, world_size)
        with contextlib.ExitStack() as on_failure:
            signals = connect_mesh(rendezvous, on_failure)
            letters = connect_mesh(rendezvous, on_failure)
            memory = share_memory(rendezvous, signals, buffer_bytes(world_size, lanes_for(sums)))
            rendezvous.gather()  # On Windows the memory goes when the last rank that has it exits.
            on_failure.pop_all()
        names = names or range(world_size)
        links = Connections(names[rendezvous.rank], _SPIN)
        for peer, sock in signals.items():
            links.add(names[peer], sock)
        buffer = SharedBuffer(rendezvous.rank, world_size, links, memory)
        return cls(buffer, sums, links, PointToPoint(rendezvous.rank, letters), rendezvous.timeout)

    @classmethod
    def through_store(
        cls,
        store: "Store",
        rank: int,
        world_size: int,
        timeout: float,
        *,
        secret: str,
        reduction: str = "cpu",
        names: Sequence[int] = (),
    ) -> "Shm":
        config = RendezvousConfig.through_store(store, rank, world_size, LOOPBACK, secret, timeout)
        with join_rendezvous(config, timeout) as rendezvous:
            return cls.open(rendezvous, reduction, names)

    def __init__(
        self,
        buffer: SharedBuffer,
        schedule: Schedule,
        links: Connections,
        p2p: PointToPoint,
        timeout: float,
    ) -> None:
        super().__init__(buffer.rank, buffer.world_size, timeout)
        self._buffer, self._schedule, self._links, self._p2p = buffer, schedule, links, p2p

    @override
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        with self.guarded():
            return _Transfer(self, self._p2p.send(tensor, destination, tag), [destination])

    @override
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        with self.guarded():
            peers = list(self._links.peers) if source is None else [source]
            return _Transfer(self, self._p2p.receive(tensor, peers, tag), peers)

    @override
    def check_peers(self) -> None:
        # If another thread is in a collective, it is watching them already.
        if self._lock.acquire(blocking=False):
            try:
                self._links.check()
            finally:
                self._lock.release()

    def finish(self, transfer: "concurrent.futures.Future[int]", peers: Sequence[int]) -> int:
        with self.guarded():
            deadline = Deadline(self._timeout, "in send or recv")
            while not concurrent.futures.wait([transfer], POLL_INTERVAL).done:
                self.check_peers()
                deadline.check(peers)
            if transfer.exception():
                self.check_peers()  # The peer may have hung up because of a third rank.
            return transfer.result()

    @override
    def _reduce(self, tensor: Tensor, op: str, *, keep: bool) -> None:
        reduce(self._buffer, self._schedule, tensor, op, keep=keep)

    @override
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        buffer = self._buffer
        for start, _ in chunks(tensor.numel(), SLOT_BYTES // tensor.element_size()):
            slot = buffer.slots(CURRENT, tensor.dtype)[source]
            if self.rank == source:
                buffer.put(tensor, start, slot)
            buffer.step()
            if self.rank != source:
                buffer.take(tensor, start, slot)

    @override
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        buffer = self._buffer
        for start, _ in chunks(tensor.numel(), SLOT_BYTES // tensor.element_size()):
            slots = buffer.slots(CURRENT, tensor.dtype)
            buffer.put(tensor, start, slots[self.rank])
            buffer.step()
            for output, slot in zip(outputs, slots, strict=True):
                buffer.take(output, start, slot)

    @override
    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        for start, parts in self._deal(inputs, output.numel()):
            result = torch.empty_like(parts[0])
            combine(parts, op, out=result)
            write_chunk(output, start, result)

    @override
    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        for start, parts in self._deal(inputs, longest):
            for output, part in zip(outputs, parts, strict=True):
                self._buffer.take(output, start, part)

    @override
    def _barrier(self) -> None:
        self._buffer.step()

    @override
    def _begin(self, description: str) -> None:
        self._buffer.begin(description, self._timeout)

    @override
    def _report(self, error: BaseException) -> None:
        self._links.report(error)

    @override
    def _close(self) -> None:
        self._links.close()
        self._p2p.close()
        self._buffer.close()

    def _deal(self, inputs: Sequence[Tensor], longest: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Send inputs[r] to rank r. Yields each chunk's start, and what each rank sent here."""
        dtype = inputs[0].dtype
        room = SLOT_BYTES // dtype.itemsize // self.world_size
        for start, length in chunks(longest, room):
            slots = self._buffer.slots(CURRENT, dtype)
            for rank, tensor in enumerate(inputs):
                self._buffer.put(tensor, start, slots[self.rank][rank * room :][:length])
            self._buffer.step()
            yield start, [slot[self.rank * room :][:length] for slot in slots]


class _Transfer:
    def __init__(
        self, shm: Shm, future: "concurrent.futures.Future[int]", peers: Sequence[int]
    ) -> None:
        self._shm, self._future, self._peers = shm, future, peers

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> int:
        return self._shm.finish(self._future, self._peers)
