"""Reduction "hierarchical" on several hosts: shm within each, and Gloo between their leaders."""

import contextlib

import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from anyreduce._backends.gloo.flat import Gloo
from anyreduce._backends.interface import BackendContext
from anyreduce._backends.shm.backend import Shm
from anyreduce._process.timeouts import REPORT_DELAY
from anyreduce._tensors.arithmetic import accumulator, divide


class Hierarchy(Gloo):
    """Sends reductions and broadcasts between hosts once. All else is flat, between all ranks.

    A host's leader is its lowest rank. A host with one rank has no shm.
    """

    def __init__(self, context: BackendContext, address: str) -> None:
        rendezvous, store, self._hosts = context.rendezvous, context.store, context.hosts
        assert store
        rank, timeout = rendezvous.rank, rendezvous.timeout
        super().__init__(store, rank, range(rendezvous.world_size), timeout, address)
        host = self._host_of(rank)
        self._neighbours = self._hosts[host]
        self._local = self._leaders = None
        with contextlib.ExitStack() as parts:
            parts.callback(super()._close)
            if rank == self._neighbours[0]:
                leaders = dist.PrefixStore("leaders", store)
                self._leaders = Gloo(
                    leaders, host, [ranks[0] for ranks in self._hosts], timeout, address
                )
                parts.callback(self._leaders.close)
            if len(self._neighbours) > 1:
                self._local = Shm.through_store(
                    dist.PrefixStore(f"host {host}", store),
                    self._neighbours.index(rank),
                    self._neighbours,
                    timeout + REPORT_DELAY,  # Only a leader knows of a cut link.
                    secret=rendezvous.token,
                )
                parts.callback(self._local.close)
            self._parts = parts.pop_all()

    @override
    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        total = tensor.to("cpu", accumulator(tensor.dtype, op))
        partial_op = "sum" if op == "mean" else op
        if self._local:
            self._local.reduce(total, partial_op, 0)
        if self._leaders:
            self._leaders._all_reduce(total, partial_op)
            if op == "mean":
                divide(total, self.world_size)
        if self._local:
            self._local.broadcast(total, 0)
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
    def _report(self, error: BaseException) -> None:
        if self._local:
            self._local.fail(error)
        if self._leaders:
            self._leaders.close()  # Gloo has no other way to tell the other hosts.

    @override
    def _interrupt(self) -> None:
        super()._interrupt()
        for part in filter(None, (self._local, self._leaders)):
            part._interrupt()

    @override
    def _close(self) -> None:
        self._parts.close()

    def _host_of(self, rank: int) -> int:
        return next(host for host, ranks in enumerate(self._hosts) if rank in ranks)
