"""The collectives, as steps over the ring.

Each rank owns two slots and uses them in turn. In a step it writes its slot, signals every peer,
waits for all their signals, and reads their slots. It writes that slot again two steps later,
when every peer has signalled the step between, and so has finished reading. Copies to and from a
GPU block, so a slot is never handed back while one is in flight.
"""

import concurrent.futures
import contextlib
import mmap
import socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.arithmetic import combine
from anyreduce._backends.base import Transfer, Transport, disagreement
from anyreduce._backends.shm.chunks import read_chunk, write_chunk
from anyreduce._backends.shm.mail import Mail
from anyreduce._backends.shm.mesh import connect_mesh
from anyreduce._backends.shm.system import share_memory
from anyreduce._net.invitation import Invitation
from anyreduce._net.links import Links
from anyreduce._net.patience import SLICE, Patience, let_threads_see_ctrl_c
from anyreduce._net.rendezvous import Rendezvous, meet
from anyreduce._net.sockets import LOOPBACK

if TYPE_CHECKING:
    from torch.distributed import Store

SLOT_BYTES = 1 << 20


class Shm(Transport):
    @classmethod
    def open(cls, rendezvous: Rendezvous) -> "Shm":
        with contextlib.ExitStack() as on_failure:
            signals = connect_mesh(rendezvous, on_failure)
            letters = connect_mesh(rendezvous, on_failure)
            memory = share_memory(rendezvous, signals, 2 * rendezvous.world_size * SLOT_BYTES)
            rendezvous.gather()  # On Windows the memory goes when the last rank that has it exits.
            on_failure.pop_all()
        return cls(rendezvous.rank, signals, letters, memory, rendezvous.timeout)

    @classmethod
    def through_store(
        cls, store: "Store", rank: int, world_size: int, timeout: float, *, secret: str
    ) -> "Shm":
        invitation = Invitation.through_store(store, rank, world_size, LOOPBACK, secret, timeout)
        with meet(invitation, timeout) as rendezvous:
            return cls.open(rendezvous)

    def __init__(
        self,
        rank: int,
        signals: dict[int, socket.socket],
        letters: dict[int, socket.socket],
        memory: mmap.mmap,
        timeout: float,
    ) -> None:
        super().__init__(rank, len(signals) + 1, timeout)
        self._links = Links(rank)
        for peer, sock in signals.items():
            self._links.add(peer, sock)
        self._mail = Mail(rank, letters)
        # The tensor keeps the mapping alive, and the last view of it to go unmaps it.
        self._ring = torch.frombuffer(memory, dtype=torch.uint8).view(2, -1, SLOT_BYTES)
        self._slots_by_dtype: dict[torch.dtype, list[tuple[Tensor, ...]]] = {}
        self._steps = self._calls = 0
        self._description = ""
        let_threads_see_ctrl_c()

    @override
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        with self.guarded():
            return _Transfer(self, self._mail.send(tensor, destination, tag), [destination])

    @override
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        with self.guarded():
            peers = list(self._links.peers) if source is None else [source]
            return _Transfer(self, self._mail.receive(tensor, peers, tag), peers)

    def finish(self, transfer: "concurrent.futures.Future[int]", peers: Sequence[int]) -> int:
        with self.guarded():
            patience = Patience(self._timeout, "in send or recv")
            while not concurrent.futures.wait([transfer], SLICE).done:
                self._check_peers()
                patience.check(peers)
            if transfer.exception():
                self._check_peers()  # The peer may have hung up because of a third rank.
            return transfer.result()

    @override
    def _reduce(self, tensor: Tensor, op: str, *, keep: bool) -> None:
        # One rank computes each element, so all ranks end with the same bits.
        for start, length in _chunks(tensor.numel(), SLOT_BYTES // tensor.element_size()):
            edges = [length * rank // self.world_size for rank in range(self.world_size + 1)]
            share = slice(edges[self.rank], edges[self.rank + 1])
            read_chunk(tensor, start, self._own_slot(tensor.dtype))
            parts = [slot[share] for slot in self._step(tensor.dtype)]
            combine(parts, op, out=self._own_slot(tensor.dtype)[share])
            results = self._step(tensor.dtype)
            for rank, slot in enumerate(results if keep else ()):
                write_chunk(tensor, start + edges[rank], slot[edges[rank] : edges[rank + 1]])

    @override
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        for start, _ in _chunks(tensor.numel(), SLOT_BYTES // tensor.element_size()):
            if self.rank == source:
                read_chunk(tensor, start, self._own_slot(tensor.dtype))
            slots = self._step(tensor.dtype)
            if self.rank != source:
                write_chunk(tensor, start, slots[source])

    @override
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        for start, _ in _chunks(tensor.numel(), SLOT_BYTES // tensor.element_size()):
            read_chunk(tensor, start, self._own_slot(tensor.dtype))
            for output, slot in zip(outputs, self._step(tensor.dtype), strict=True):
                write_chunk(output, start, slot)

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
                write_chunk(output, start, part)

    @override
    def _barrier(self) -> None:
        self._step(torch.uint8)

    @override
    def _begin(self, description: str) -> None:
        self._calls += 1
        self._description = f"{description} (call {self._calls})"

    @override
    def _report(self, error: BaseException) -> None:
        self._links.report(error)

    @override
    def _close(self) -> None:
        self._links.close()
        self._mail.close()
        self._slots_by_dtype.clear()
        del self._ring

    def _deal(self, inputs: Sequence[Tensor], longest: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Send inputs[r] to rank r. Yields each chunk's start, and what each rank sent here."""
        dtype = inputs[0].dtype
        lane = SLOT_BYTES // dtype.itemsize // self.world_size
        for start, length in _chunks(longest, lane):
            own = self._own_slot(dtype)
            for rank, tensor in enumerate(inputs):
                read_chunk(tensor, start, own[rank * lane :][:length])
            yield start, [slot[self.rank * lane :][:length] for slot in self._step(dtype)]

    def _slots(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if dtype not in self._slots_by_dtype:
            self._slots_by_dtype[dtype] = [turn.unbind() for turn in self._ring.view(dtype)]
        return self._slots_by_dtype[dtype][self._steps % 2]

    def _own_slot(self, dtype: torch.dtype) -> Tensor:
        return self._slots(dtype)[self.rank]

    def _step(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Publish this rank's slot, and return every rank's once they have done the same."""
        signal = self._description.encode()
        self._links.send(signal)
        signals = self._links.receive(Patience(self._timeout, f"in {self._description}"))
        if any(other != signal for other in signals.values()):
            signals[self.rank] = signal
            raise disagreement({rank: text.decode() for rank, text in signals.items()})
        slots = self._slots(dtype)
        self._steps += 1
        return slots

    def _check_peers(self) -> None:
        # If another thread is in a collective, it is watching them already.
        if self._lock.acquire(blocking=False):
            try:
                self._links.check()
            finally:
                self._lock.release()


class _Transfer:
    def __init__(
        self, shm: Shm, future: "concurrent.futures.Future[int]", peers: Sequence[int]
    ) -> None:
        self._shm, self._future, self._peers = shm, future, peers

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> int:
        return self._shm.finish(self._future, self._peers)


def _chunks(elements: int, size: int) -> Iterator[tuple[int, int]]:
    """Starts and lengths. Never none, since ranks must compare calls on empty tensors too."""
    for start in range(0, max(elements, 1), size):
        yield start, min(size, elements - start)
