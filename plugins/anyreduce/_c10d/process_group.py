"""A Backend as a ProcessGroup, so that stock DDP and other people's calls work."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from anyreduce._backends.execution import Transfer
from anyreduce._c10d.async_saves import is_for_a_checkpoint
from anyreduce._c10d.group_base import GroupBase
from anyreduce._c10d.work import (
    Caller,
    Results,
    TransferWork,
    caller_of,
    completed_work,
    finish_gpu_work,
    runs_at_once,
    seconds_of,
    started_work,
)
from anyreduce._errors import OptionError
from anyreduce._queue.streams import gpu_among, tensors_in
from anyreduce._rendezvous.deadline import call_timeout
from anyreduce._tensors.aliasing import writable
from anyreduce._tensors.conversions import HOST
from anyreduce._tensors.sums import Factor
from anyreduce._torch.compiling import never_compiled

_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max", "PRODUCT": "product"}
_OPS |= {"BAND": "band", "BOR": "bor", "BXOR": "bxor"}
# To ask an op for its name takes several times as long.
_OPS_BY_VALUE = {getattr(dist.ReduceOp, name).value: op for name, op in _OPS.items()}


def _collective(method: Callable[..., Results]) -> Callable[..., dist.Work]:
    """Run a method now or in the background, as its caller expects, and make its result a Work.

    `opts`, which has the call's timeout, comes last or by keyword.
    """

    @functools.wraps(method)
    def call(group: "ProcessGroup", *args: Any, **kwargs: Any) -> dist.Work:
        opts = kwargs.get("opts", args[-1] if args else None)
        timeout = seconds_of(getattr(opts, "timeout", None))
        # Objects travel as bytes, on whichever GPU is current.
        if (report := group.at_first_gpu_call) and (device := gpu_among(args, floats_only=True)):
            group.at_first_gpu_call = None
            report(device)
        caller = caller_of(sys._getframe(), opts)
        if threading.current_thread() is not group.opener and is_for_a_checkpoint(sys._getframe()):
            group = group.for_checkpoints()
        elif group._host_calls and (tensors := tensors_in(args)):
            group = group.for_device(tensors[0].device)
        elif group._host_calls and not group._is_bound:  # A barrier.
            group = group.for_device(getattr(opts, "device", HOST))
        if timeout is None and caller is Caller.WAITS:  # The common case, by the shortest way.
            return completed_work(method(group, *args, **kwargs), same_stream=True)
        with call_timeout(timeout):
            if runs_at_once(group._backend, caller, args):
                return completed_work(method(group, *args, **kwargs))
            return started_work(group._backend, lambda: method(group, *args, **kwargs), caller)

    return call


@never_compiled()
class ProcessGroup(GroupBase):
    """Forwards to a Backend. torch calls each method by name, at times with `opts` by keyword."""

    @_collective
    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Results:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors  # As DDP's join() has it.
        op, factor = _op(opts)
        for tensor in tensors:
            if factor is not None:
                self._backend.sum_premultiplied("all_reduce", tensor, tensor, factor)
            elif tensor.is_sparse:
                self._backend.all_reduce_sparse(tensor, op)
            else:
                self._backend.all_reduce(tensor, op)
        return tensors

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Results:
        (op, factor), root, backend = _op(opts), self._checked(opts.rootRank), self._backend
        if factor is None:
            backend.reduce(tensors[0], op, root)
        else:
            name, keeps = f"reduce to rank {backend.names[root]}", root == backend.rank
            backend.sum_premultiplied(name, tensors[0] if keeps else None, tensors[0], factor)
        return tensors

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Results:
        self._backend.broadcast(tensors[0], self._checked(opts.rootRank))
        return tensors

    @_collective
    def barrier(self, opts: Any = None) -> Results:
        self._backend.barrier()
        return []

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        with call_timeout(seconds_of(timeout)):
            self.for_device(HOST)._backend.monitored_barrier()

    @_collective
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Results:
        if len({output.numel() for output in outputs[0]}) > 1:  # NCCL allows uneven sizes.
            self._backend.all_to_all("all_gather", outputs[0], inputs * self.size())
        else:
            self._backend.all_gather(outputs[0], inputs[0])
        return outputs[0]

    @_collective
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Results:
        if {len(of_a_rank) for of_a_rank in outputs} != {len(inputs)}:
            raise OptionError(
                f"all_gather_coalesced needs a list of {len(inputs)} outputs for each rank."
            )
        for tensor, *parts in zip(inputs, *outputs, strict=True):
            self._backend.all_gather(parts, tensor)
        return [output for of_a_rank in outputs for output in of_a_rank]

    @_collective
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Results:
        self._backend.all_gather(self._split(output), tensor)
        return [output]

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Results:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._backend.all_gather(self._split(output), tensor)
        return outputs

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Results:
        return self._gather(lambda: outputs[0], inputs[0], opts.rootRank)

    @_collective
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Results:
        self._gather(lambda: self._split(output), tensor, opts.rootRank)
        return [output]

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Results:
        root = self._checked(opts.rootRank)
        sent = inputs[0] if root == self._backend.rank else self._only(outputs[0], None)
        name = f"scatter from rank {self._backend.names[root]}"
        self._backend.all_to_all(name, self._only(outputs[0].data, root), sent)
        return outputs

    @_collective
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Results:
        self._reduce_scatter(outputs[0], inputs[0], opts)
        return outputs

    @_collective
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Results:
        self._reduce_scatter(output, self._split(tensor), opts)
        return [output]

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Results:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._reduce_scatter(output, self._split(tensor), opts)
        return outputs

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Results:
        self._backend.all_to_all("all_to_all", outputs, inputs)
        return outputs

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Results:
        outputs, inputs = self._split(output.data, output_rows), self._split(tensor, input_rows)
        self._backend.all_to_all("all_to_all", outputs, inputs)
        return [output]

    def send(self, tensors: list[Tensor], destination: int, tag: int = 0) -> dist.Work:
        finish_gpu_work(tensors)
        backend = self.for_device(tensors[0].device)._backend
        return self._transferring(backend.send(tensors[0], self._peer(destination), tag))

    def recv(self, tensors: list[Tensor], source: int | None, tag: int = 0) -> dist.Work:
        finish_gpu_work(tensors)
        backend = self.for_device(tensors[0].device)._backend
        peer = None if source is None else self._peer(source)
        return self._transferring(backend.receive(writable(tensors[0]).data, peer, tag))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _transferring(self, transfer: Transfer) -> dist.Work:
        work = TransferWork(transfer)
        if self._coalesced_transfers is not None:
            self._coalesced_transfers.append(work)
        return work

    gather_into_tensor = gather_single
    allreduce_coalesced = allreduce
    # The names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _reduce_scatter(self, output: Tensor, inputs: list[Tensor], opts: Any) -> None:
        op, factor = _op(opts)
        if factor is None:
            self._backend.reduce_scatter(output, inputs, op)
        else:
            self._backend.sum_premultiplied("reduce_scatter", output, inputs, factor)

    def _gather(self, outputs: Callable[[], list[Tensor]], tensor: Tensor, root: int) -> Results:
        """Only the root has `outputs`."""
        is_root = self._checked(root) == self._backend.rank
        received = outputs() if is_root else self._only(tensor, None)
        name = f"gather to rank {self._backend.names[root]}"
        self._backend.all_to_all(name, received, self._only(tensor, root))
        return received

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise OptionError(f"There is no rank {rank} in a group of {self.size()}.")
        return rank

    def _peer(self, rank: int) -> int:
        if rank == self._backend.rank:
            rank = self._backend.names[rank]
            raise OptionError(f"Rank {rank} cannot send to or receive from itself. Use copy_().")
        return self._checked(rank)

    def _only(self, tensor: Tensor, rank: int | None) -> list[Tensor]:
        """Return a list with `tensor` at `rank`, and empty tensors elsewhere."""
        return [tensor if i == rank else tensor.new_empty(0) for i in range(self.size())]

    def _split(self, tensor: Tensor, rows: Sequence[int] = ()) -> list[Tensor]:
        """Return a view for each rank: of so many `rows` each, or else all of one size."""
        tensor = tensor.detach()
        if rows:
            return list(tensor.split(list(rows)))
        if tensor.is_contiguous():
            tensor = tensor.view(-1)
        if len(tensor) % self.size():
            raise OptionError(
                f"A tensor of length {len(tensor)} cannot be split among {self.size()} ranks."
            )
        return list(tensor.tensor_split(self.size()))


def _op(opts: Any) -> tuple[str, Factor | None]:
    """Return our name for the reduction, and the factor of a PREMUL_SUM."""
    if opts is None:
        return "sum", None
    op = getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    if ours := _OPS_BY_VALUE.get(kind.value):
        return ours, None
    # Only newer releases have an attribute for the factor.
    if kind.name != "PREMUL_SUM" or kind is op or (factor := op.__getstate__()[1]) is None:
        raise OptionError(
            f"ReduceOp.{kind.name} cannot be used as it is. Use one of {', '.join(_OPS)}, "
            "or give PREMUL_SUM its factor."
        )
    return "sum", factor
