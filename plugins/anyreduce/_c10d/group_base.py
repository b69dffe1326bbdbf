"""All that torch asks of a ProcessGroup, other than its collectives."""

import contextlib
import ctypes
import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from typing_extensions import Self

from anyreduce._backends.failures import errors_from
from anyreduce._backends.interface import Backend, SingleRank
from anyreduce._c10d.async_saves import finish_saves
from anyreduce._c10d.work import completed_work
from anyreduce._plan import Plan
from anyreduce._process.shutdown import is_failure
from anyreduce._queue.calls import Call, CallQueue
from anyreduce._rendezvous.store import join_store
from anyreduce._torch.compiling import never_compiled

# torch's stubs give the methods overloads that a Python group is never called with.
_Stock: Any = dist.ProcessGroup


@dataclasses.dataclass(frozen=True)
class Identity:
    """What a group says that it is. torch moves a tensor of any other device type to the first."""

    name: str
    device_types: tuple[str, ...]
    is_borrowed: bool = False  # It is that of a library which a script has asked for.


def name_in_torch(plan: Plan) -> str:
    return f"anyreduce_{plan.backend}"


@errors_from("new_group()")
def open_subgroup(
    parent: Backend, store: dist.Store, rank: int, names: Sequence[int], timeout: float
) -> Backend:
    is_alone = len(names) == 1
    subgroup = (
        SingleRank(timeout, names) if is_alone else parent.new_group(store, rank, names, timeout)
    )
    parent.subgroups.add(subgroup)
    subgroup.timesheet = parent.timesheet
    return subgroup


@never_compiled()
class GroupBase(_Stock):  # type: ignore[misc]
    """A stock group keeps these things in its C++ backends, and a Python group has none.

    Attributes:
        opener: The thread that made the group. On any other, a checkpoint may run beside training.
        plan: That of the first group, from which this one may have been made.
        at_first_gpu_call: Is called once, with the device of the first floats on a GPU.
        at_shutdown: Is closed with the group.
    """

    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self, plan: Plan, backend: Backend, store: dist.TCPStore, identity: Identity
    ) -> None:
        super().__init__(backend.rank, backend.world_size)
        self.plan, self.identity = plan, identity
        self._backend = backend
        self._store: dist.TCPStore | None = store  # Until the group is closed.
        self.at_first_gpu_call: Callable[[torch.device], None] | None = None
        self.at_shutdown = contextlib.ExitStack()
        self.opener = threading.current_thread()
        self._name = self._description = ""
        self._coalesced_transfers: list[dist.Work] | None = None
        self._before_coalescing: Call | None = None
        self._checkpoints: Self | None = None
        self._host_calls: Self | None = None
        self._is_bound = False  # To a GPU, by device_id=. Stock then gives barriers to NCCL.

    def over(self, backend: Backend) -> Self:
        """Return a group like this one, over a subgroup of its backend."""
        assert self._store
        return type(self)(self.plan, backend, self._store, self.identity)

    def separate_host_calls(self, store: dist.Store, *, is_bound: bool) -> None:
        """Give CPU tensors an order of their own, as stock does when Gloo has them and NCCL not."""
        self._host_calls = self.over(self._open_twin(dist.PrefixStore("host calls", store)))
        self._is_bound = is_bound

    def for_device(self, device: torch.device) -> Self:
        return self._host_calls if self._host_calls and device.type == "cpu" else self

    def for_checkpoints(self) -> Self:
        """Return a second group of the same ranks, for a save that runs beside training.

        Stock gives such a save Gloo, and training NCCL. In one group, the ranks would interleave
        the calls of the two threads differently.
        """
        backend, first = self._backend, self._store

        def connect() -> Backend:
            assert first
            # A connection of its own, since a thread that waits in the store holds that up.
            store = join_store(first.host, first.port, backend.timeout)
            return self._open_twin(dist.PrefixStore(f"checkpoints of {self._name}", store))

        if self._checkpoints is None:
            with backend.guarded():
                try:
                    second = backend.monitor.run(connect, backend.timeout)
                except BaseException:
                    # A thread may be left waiting in the store. Were that to close as Python
                    # exits, the thread would wake, and abort the process.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(first))
                    raise
            self._checkpoints = self.over(second)
        return self._checkpoints

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._own_backends():
            backend.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        if is_failure(error := sys.exc_info()[1]):  # In a `finally` block.
            self._backend.explain_leaving(error)
        finish_saves(self._backend)
        self._close()

    def abort(self) -> None:
        for backend in self._own_backends():
            backend.abort()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Older torch only lets go of a group that is destroyed."""
        if not is_finalizing():  # By then an exit handler has closed it, and torch is half gone.
            self._close()

    @property
    def _device_types(self) -> list[torch.device]:
        # Empty while torch makes the group, or newer releases look for C++ backends to record.
        is_made = self in distributed_c10d._world.pg_map
        return list(map(torch.device, self.identity.device_types)) if is_made else []

    def _get_backend(self, device: torch.device) -> Self:
        return self

    get_backend = _get_backend

    def _has_hooks(self) -> bool:  # Older torch asks this of any group that is named "nccl".
        return False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced_transfers, self._before_coalescing = [], self._queue_of(device).last

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        """Wait for the calls since the start. Their callers hold only the Work that this gives."""
        transfers, self._coalesced_transfers = self._coalesced_transfers or [], None
        for transfer in transfers:
            transfer.wait()
        if (queue := self._queue_of(device)).last is not self._before_coalescing:
            queue.drain()
        return completed_work()

    def _queue_of(self, device: torch.device) -> CallQueue:
        return self.for_device(torch.device(device))._backend.queue

    def name(self) -> str:
        return self.identity.name

    _get_backend_name = name

    def getBackendName(self) -> str:
        """For C++, which by a library's name would look for that library's own objects."""
        return name_in_torch(self.plan)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc

    def _own_backends(self) -> list[Backend]:
        return [group._backend for group in (self, self._host_calls, self._checkpoints) if group]

    def _open_twin(self, store: dist.Store) -> Backend:
        own = self._backend
        return open_subgroup(own, store, own.rank, own.names[: own.world_size], own.timeout)

    def _close(self) -> None:
        for backend in self._own_backends():
            backend.close()
        self.at_shutdown.close()
        self._store = None
