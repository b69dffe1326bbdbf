"""torch.distributed's queries and process groups, for one process. Signatures are stock's.

Each class and function here is served under its own name, but for those that start with `require_`.
"""

import os
import sys
from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import parse_qsl, urlparse

from anyreduce._errors import BackendError, OptionError
from anyreduce._intercept.availability import can_serve_nccl, has_other_ranks
from anyreduce._log import announce
from anyreduce._rendezvous.environment import read_integer

UNREACHABLE_RANKS = (
    "This torch was built without torch.distributed, so code that calls it cannot reach the other "
    "ranks of anyreduce's group.\nUse the methods of that group, or run one rank."
)


class Backend(str):
    UNDEFINED, GLOO, NCCL, MPI, UCC, XCCL = "undefined", "gloo", "nccl", "mpi", "ucc", "xccl"
    default_device_backend_map: ClassVar = {"cpu": GLOO, "cuda": NCCL}

    def __new__(cls, name: str) -> str:  # type: ignore[misc]
        return name.lower()  # A plain string, as in stock, so that a saved one opens anywhere.


class ProcessGroup:
    asked = Backend.GLOO  # Of one that release 0.2.0 pickled.

    def __init__(self, backend: str = Backend.UNDEFINED) -> None:
        self.asked = backend.lower()

    def name(self) -> str:
        return Backend.GLOO if self.asked == Backend.GLOO else Backend.NCCL

    def rank(self) -> int:
        return 0

    def size(self) -> int:
        return 1


class GroupMember:
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = -100


group = GroupMember


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: object = None,
    world_size: int = -1,
    rank: int = -1,
    *unused: object,
    **also_unused: object,
) -> None:
    if GroupMember.WORLD:
        raise ValueError("trying to initialize the default process group twice!")
    if world_size < 0:
        query = dict(parse_qsl(urlparse(init_method or "").query))
        world_size = int(query.get("world_size") or read_integer("WORLD_SIZE", default=1))
    if world_size > 1:
        raise BackendError(
            "This torch was built without torch.distributed, so a program that uses it can run "
            f"as one process, and not as {world_size}.\nStart one rank, on one GPU, or install a "
            "torch that has torch.distributed. If you can edit the program, these need none: "
            "Lightning's strategy=\"anyreduce\", Ray Train's AnyReduceConfig, and "
            "`group = anyreduce.init()` with `group.wrap(model)` in place of DDP."
        )
    require_rank_0(max(rank, 0))
    GroupMember.WORLD = ProcessGroup(backend or Backend.UNDEFINED)
    request = f'"{backend}"' if backend else ""
    announce(
        f"anyreduce: init_process_group({request}) is served by a group of one: "
        "torch was built without torch.distributed"
    )


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    if require_group(group) is GroupMember.WORLD:
        GroupMember.WORLD = None


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: object = None,
    backend: str | None = None,
    *unused: object,
    **also_unused: object,
) -> ProcessGroup:
    default = require_group(None)
    for rank in ranks or ():
        require_rank_0(rank)
    return ProcessGroup(backend or default.asked)


def is_initialized() -> bool:
    if has_other_ranks():  # False would leave each of them with its own values, in silence.
        raise BackendError(UNREACHABLE_RANKS)
    return GroupMember.WORLD is not None


def _get_default_group() -> ProcessGroup:
    return require_group(None)


def get_rank(group: ProcessGroup | None = None) -> int:
    return require_group(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return require_group(group).size()


def get_backend(group: ProcessGroup | None = None) -> str:
    return require_group(group).asked


def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    return require_rank_0(group_rank)


def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    return require_rank_0(global_rank)


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return [get_rank(group)]


def is_nccl_available() -> bool:
    return can_serve_nccl(sys._getframe(1), "is_nccl_available")


def is_gloo_available() -> bool:
    return True


def is_mpi_available() -> bool:
    return False


is_ucc_available = is_xccl_available = is_mpi_available


def is_backend_available(backend: str) -> bool:
    if backend.lower() == Backend.NCCL:
        return can_serve_nccl(sys._getframe(1), "is_backend_available")
    return backend.lower() == Backend.GLOO


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def require_group(group: ProcessGroup | None) -> ProcessGroup:
    if has_other_ranks():
        raise BackendError(UNREACHABLE_RANKS)
    if GroupMember.WORLD is None:
        raise ValueError(  # Stock's type and words, which callers look for.
            "Default process group has not been initialized, please make sure to call "
            "init_process_group."
        )
    return group or GroupMember.WORLD


def require_rank_0(rank: int | None) -> int:
    if rank:
        raise OptionError(f"There is no rank {rank} in a group of 1.")
    return 0
