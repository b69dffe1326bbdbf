"""The backend "anyreduce", which torch loads from its entry points when a script names it."""

from typing import Any

import torch.distributed as dist

from anyreduce._c10d.default_group import create_group
from anyreduce._c10d.group_base import GroupBase
from anyreduce._intercept.groups import open_named_group

NAME = "anyreduce"


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> GroupBase:
    if isinstance(dist.group.WORLD, GroupBase):
        return create_group(options, backend_options)
    call = {
        "backend": NAME,
        "store": options.store,
        "group_name": options.group_id,
        "group_rank": options.group_rank,
        "group_size": options.group_size,
        "global_ranks_in_group": options.global_ranks_in_group,
        "timeout": options.timeout,
    }
    return open_named_group(call)
