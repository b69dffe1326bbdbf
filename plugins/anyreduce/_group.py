"""The ranks of one job, and what they can do together."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from anyreduce._backends.arithmetic import OPS
from anyreduce._backends.base import Backend
from anyreduce._ddp.replica import Replica
from anyreduce._devices.placement import require_on_device
from anyreduce._errors import OptionError
from anyreduce._membership import Membership
from anyreduce._options import parse_choice
from anyreduce._plan import Plan, uses_torch_distributed
from anyreduce._versions import TORCH, warn_if_untested

_groups: list["Group"] = []


class Group:
    """Made by `anyreduce.init()`. Every rank must make the same calls in the same order.

    Attributes:
        rank: This process's number, from 0.
        world_size: The number of ranks.
        device: Where this rank's model belongs.
        plan: What was chosen, and why.
    """

    def __init__(self, plan: Plan, collectives: Backend, cleanup: contextlib.ExitStack) -> None:
        warn_if_untested(TORCH)
        self.plan = plan
        self.rank, self.world_size = collectives.rank, collectives.world_size
        self.device = torch.device(plan.ranks[self.rank].device)
        self._backend = collectives
        self._membership = Membership(
            collectives, cleanup, is_default_group=uses_torch_distributed(plan)
        )
        if self.world_size > 1:
            _groups.append(self)
            cleanup.callback(_groups.remove, self)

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
        """Every rank's tensor, stacked in rank order along a new first dimension."""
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
        self._membership.leave()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def current_group() -> Group | None:
    """The newest group of several ranks that is still open in this process."""
    return next((group for group in reversed(_groups) if group._membership.is_open), None)


def membership_of(group: Group) -> Membership:
    return group._membership


def backend_of(group: Group) -> Backend:
    return group._membership.collectives


def _checked(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OptionError(
            f"Collectives take a tensor, and this is a {type(tensor).__name__}. Use torch.tensor()."
        )
    return tensor
