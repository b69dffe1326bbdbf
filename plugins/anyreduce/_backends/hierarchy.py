"""Reduction "hierarchical" on several hosts: shm within each, and Gloo between their leaders."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.arithmetic import accumulator, divide
from anyreduce._backends.base import Transfer, Transport
from anyreduce._backends.shm.backend import Shm
from anyreduce._rendezvous.deadline import REPORT_DELAY
from anyreduce._rendezvous.rendezvous import Rendezvous

if TYPE_CHECKING:
    from torch.distributed import Store


class Hierarchy(Transport):
    """Reductions and broadcasts cross between hosts once. All else goes over `flat`.

    A host's leader is its lowest rank. A host with one rank has no shm.
    """

    def __init__(
        self,
        connect: Callable[["Store", int, int, float], Transport],
        store: "Store",
        hosts: Sequence[Sequence[int]],
        rendezvous: Rendezvous,
    ) -> None:
        rank, timeout = rendezvous.rank, rendezvous.timeout
        super().__init__(rank, rendezvous.world_size, timeout)
        self._hosts = hosts
        host = self._host_of(rank)
        self._neighbours = hosts[host]
        self._local = self._leaders = None
        with contextlib.ExitStack() as parts:
            self._flat = connect(store, rank, self.world_size, timeout)
            parts.callback(self._flat.close)
            if rank == self._neighbours[0]:
                self._leaders = connect(
                    dist.PrefixStore("leaders", store), host, len(hosts), timeout
                )
                parts.callback(self._leaders.close)
            if len(self._neighbours) > 1:
                self._local = Shm.through_store(
                    dist.PrefixStore(f"host {host}", store),
                    self._neighbours.index(rank),
                    len(self._neighbours),
                    timeout + REPORT_DELAY,  # Only a leader knows of a cut link.
                    secret=rendezvous.token,
                    names=self._neighbours,
                )
                parts.callback(self._local.close)
            self._parts = parts.pop_all()

    @override
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        with self.guarded():
            return self._flat.send(tensor, destination, tag)

    @override
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        with self.guarded():
            return self._flat.receive(tensor, source, tag)

    @override
    def _begin(self, description: str) -> None:
        if not self.roll_call:
            self._flat._begin(description)

    @override
    def _reduce(self, tensor: Tensor, op: str, *, keep: bool) -> None:
        total = tensor.to("cpu", accumulator(tensor.dtype, op), copy=not keep)
        partial_op = "sum" if op == "mean" else op
        if self._local:
            self._local.reduce(total, partial_op, 0)
        if self._leaders:
            self._leaders._all_reduce(total, partial_op)
            if op == "mean":
                divide(total, self.world_size)
        if self._local:
            self._local.broadcast(total, 0)
        if keep:
            tensor.copy_(total)

    @override
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        from_here = source in self._neighbours
        if self._local and from_here:
            self._local.broadcast(tensor, self._neighbours.index(source))
        if self._leaders:
            self._leaders._broadcast(tensor, self._host_of(source))
        if self._local and not from_here:
            self._local.broadcast(tensor, 0)

    @override
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        self._flat._all_gather(outputs, tensor)

    @override
    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        self._flat._reduce_scatter(output, inputs, op)

    @override
    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        self._flat._all_to_all(outputs, inputs, longest)

    @override
    def _barrier(self) -> None:
        self._flat._barrier()

    @override
    def _report(self, error: BaseException) -> None:
        if self._local:
            self._local.fail(error)
        if self._leaders:
            self._leaders.close()  # Gloo has no other way to tell the other hosts.

    @override
    def _close(self) -> None:
        self._parts.close()

    def _host_of(self, rank: int) -> int:
        return next(host for host, ranks in enumerate(self._hosts) if rank in ranks)
