"""torch's default timeouts. The hook imports this in the middle of `import torch`."""

from types import ModuleType

from anyreduce._patch import replace


def give_nccl_a_default_timeout(c10d: ModuleType) -> None:
    """Without one, stock warns that there is no NCCL before we can serve the group."""
    if c10d.default_pg_nccl_timeout is None:
        replace(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
