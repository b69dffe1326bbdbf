"""Finds or opens the group that this process is in.

As with stock DDP, it outlives fit(): users go on to test(), save, or make another Trainer. It is
kept here and not on the strategy, which Lightning pickles.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from anyreduce import BackendError, Group, Plan
from anyreduce._adapter import (
    Options,
    backend_of,
    current_group,
    facts_of,
    lifetime_of,
    make_current,
    require_consistent_numbers,
)

_opened: Group | None = None
_request: object = None


def join(
    options: Options,
    world_size: int,
    devices: Sequence[torch.device],
    device: torch.device,
    open_group: Callable[[], Group],
) -> Plan:
    """Return the plan of this process's group, opening one unless a fitting one is open already."""
    global _opened, _request
    request = options, world_size, tuple(devices)  # Alike on all ranks, so all reopen or none.
    if _opened and (_opened is not current_group() or request != _request):
        lifetime_of(_opened).leave()
        _opened = None

    if group := current_group():
        lifetime_of(group).note_failure(None)
        plan = group.plan
    elif dist.is_available() and dist.is_initialized():
        plan = _describe_default_group(device)
    else:
        _opened, _request = open_group(), request
        return _opened.plan
    _require_fit(plan, options, world_size)
    return plan


@dataclasses.dataclass
class InfiniteBarrier:
    """Lightning's barrier with no timeout. It waits when called, and at the end of a block."""

    wait: Callable[[], object]

    def __call__(self) -> None:
        self.wait()

    def __enter__(self) -> "InfiniteBarrier":
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:  # Or the others would go on, and fail for want of the data.
            self.wait()


def infinite_barrier() -> InfiniteBarrier | None:
    wait = backend_of(group).untimed_barrier() if (group := current_group()) else None
    return InfiniteBarrier(wait) if wait else None


def _describe_default_group(device: torch.device) -> Plan:
    """Make a Plan for a group that the program opened itself, which we use as stock DDP does."""
    own = facts_of(device)
    make_current(device)
    dist.all_gather_object(ranks := [own] * dist.get_world_size(), own)
    require_consistent_numbers(ranks)
    served = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    backend = served.get(device.type, str(dist.get_backend())).removeprefix("anyreduce_")
    if backend == "nccl":
        return Plan(backend, "native", tuple(ranks))
    return Plan(backend, "cpu", tuple(ranks), {"nccl": "a process group was open already"})


def _require_fit(plan: Plan, options: Options, world_size: int) -> None:
    asked = options.with_environment()
    if len(plan.ranks) != world_size:
        problem = f"{world_size} ranks were asked for, but it has {len(plan.ranks)}"
    elif asked.backend not in ("auto", plan.backend):
        problem = f'backend="{asked.backend}" was asked for, but it uses {plan.backend}'
    elif asked.reduction not in ("auto", plan.reduction):
        problem = f'reduction="{asked.reduction}" was asked for, but it uses {plan.reduction}'
    else:
        return
    raise BackendError(
        f"A process group is open already. {problem}.\n"
        "Ask for the same in both places, or leave it to the strategy to open the group."
    )
