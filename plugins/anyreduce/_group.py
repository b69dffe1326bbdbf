"""The ranks of one job: the public Group, and the state that it holds while open."""

import atexit
import contextlib
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyreduce._backends.interface import Backend, SingleRank
from anyreduce._c10d.async_saves import finish_saves, track_saves
from anyreduce._c10d.fsdp import watch_fsdp
from anyreduce._ddp.replica import Replica, backends_for_copies
from anyreduce._devices.placement import require_on_device
from anyreduce._devices.spills import watch_for_spills
from anyreduce._errors import OptionError
from anyreduce._options import parse_choice
from anyreduce._plan import Plan, uses_torch_distributed
from anyreduce._process.shutdown import is_failure, uncaught_error
from anyreduce._rendezvous.monitor import describe_failure
from anyreduce._tensors.arithmetic import OPS
from anyreduce._torch.compiling import never_compiled
from anyreduce._versions import TORCH, warn_if_untested

_groups: list["Group"] = []


@never_compiled("all_reduce", "broadcast", "all_gather", "barrier")
class Group:
    """The ranks of a job, from `anyreduce.init()`. All must make the same calls in the same order.

    Attributes:
        rank: This process's number, from 0.
        world_size: The number of ranks.
        device: Where this rank's model belongs.
        plan: What was chosen, and why.
    """

    def __init__(self, plan: Plan, backend: Backend, cleanup: contextlib.ExitStack) -> None:
        warn_if_untested(TORCH)
        self.plan = plan
        self.rank, self.world_size = backend.rank, backend.world_size
        self.device = torch.device(plan.ranks[self.rank].device)
        if self.device.type == "cuda":
            watch_for_spills()
        self._backend = backend
        self._lifetime = GroupLifetime(backend, cleanup, uses_torch_distributed(plan))
        if plan.backend != "none":  # One rank has a backend too, if it needs a process group.
            _groups.append(self)
            cleanup.callback(_groups.remove, self)
        if self.world_size > 1:
            backends_for_copies.append(backend)
            cleanup.callback(backends_for_copies.remove, backend)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        """Reduce in place, by "sum", "mean", "min", "max" or "product". Returns `tensor`."""
        self._backend.all_reduce(_checked(tensor), parse_choice("op", op, OPS))
        return tensor

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Overwrite `tensor` with that of rank `src`, and return it."""
        if src not in range(self.world_size):
            raise OptionError(f"src={src!r} is not a rank. Use 0 to {self.world_size - 1}.")
        self._backend.broadcast(_checked(tensor), int(src))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, stacked in rank order along a new first dimension."""
        shape = (self.world_size, *_checked(tensor).shape)
        stacked = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
        self._backend.all_gather(stacked.unbind(), tensor)
        return stacked

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self._backend.barrier()

    def wrap(self, model: nn.Module, **ddp_options: Any) -> nn.Module:
        """Keep `model` the same on every rank, as DistributedDataParallel does.

        The result has `.module` and `.no_sync()`. It is stock DDP wherever there are several ranks
        and torch.distributed exists.
        """
        fix = "Use group.wrap(model.to(group.device))."
        require_on_device(model, self.device, "The model", fix)
        if uses_torch_distributed(self.plan):
            device_ids = [self.device.index] if self.device.type == "cuda" else None
            return nn.parallel.DistributedDataParallel(
                model, **{"device_ids": device_ids, **ddp_options}
            )
        return Replica(model, self._backend, **ddp_options)

    def close(self) -> None:
        """Leave the group. Leaving a `with` block, or the program, does the same."""
        self.__exit__(*sys.exc_info())  # In a `finally` block, there may be a cause to pass on.

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *exception: object) -> None:
        error = exception[1] if exception else None
        if is_failure(error):  # The program may catch it, so only ranks that wait are told.
            self._backend.explain_leaving(error)
        self._lifetime.leave()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_lifetime" not in state:  # From release 0.1.0. Only a group of one can be pickled.
            state = vars(Group(state["plan"], SingleRank(), contextlib.ExitStack()))
        vars(self).update(state)


class GroupLifetime:
    """When and how a rank leaves its group. It is kept off Group, whose methods are public."""

    def __init__(self, backend: Backend, cleanup: contextlib.ExitStack, is_default: bool) -> None:
        self._backend, self._cleanup = backend, cleanup
        self._failure: BaseException | None = None
        self._default_group = weakref.ref(dist.group.WORLD) if is_default else None
        if is_default:
            track_saves()
            watch_fsdp()
        if backend.world_size > 1 or is_default:
            atexit.register(self._leave_at_exit)

    @property
    def is_open(self) -> bool:
        opened = self._default_group
        destroyed = opened and not (dist.is_initialized() and dist.group.WORLD is opened())
        return not (destroyed or self._backend.closed)

    def leave(self, cause: BaseException | None = None) -> None:
        """Close the group. The other ranks are told the `cause`, or would only see this one go."""
        atexit.unregister(self._leave_at_exit)
        if cause is not None:
            self._backend.explain_leaving(cause)
            self._backend.fail(cause)
            self._backend.monitor.report(cause)
        with self._cleanup, contextlib.closing(self._backend):
            if self._default_group:
                finish_saves(self._backend)

    def leave_with(self, exit_stack: contextlib.ExitStack) -> None:
        """Leave when `exit_stack` closes, and not in an exit handler of our own."""
        atexit.unregister(self._leave_at_exit)
        exit_stack.callback(self._leave_at_exit)

    def note_failure(self, cause: BaseException | None) -> None:
        """Record that this rank's run has ended with `cause`, or with None that a new one begins.

        The program may catch the error and exit quietly, so the other ranks are told at exit. A
        rank that has failed is not stuck, so its watchdog leaves it to the program.
        """
        # Without the traceback, whose frames would keep a model's memory after running out of it.
        self._failure = cause and describe_failure(self._backend.rank, cause)
        suspended = self._backend.monitor.exit_suspended
        (suspended.clear if cause is None else suspended.set)()

    def _leave_at_exit(self) -> None:
        self._backend.at_exit = True
        self.leave(uncaught_error() or self._failure)


def current_group() -> Group | None:
    """Return the newest group with a backend that is still open in this process."""
    return next((group for group in reversed(_groups) if group._lifetime.is_open), None)


def lifetime_of(group: Group) -> GroupLifetime:
    return group._lifetime


def backend_of(group: Group) -> Backend:
    return group._backend


def _checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OptionError(
            f"Collectives take a tensor, and this is a {type(tensor).__name__}. Use torch.tensor()."
        )
    return tensor
