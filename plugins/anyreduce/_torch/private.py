"""Checks the private names that every group needs, and gives the core those that several use."""

from typing import Any

import torch
import torch.distributed as dist

from anyreduce._table import install_on_import
from anyreduce._torch.table import ALWAYS, FOR_GPUS

install_on_import([*ALWAYS, *(FOR_GPUS if torch.backends.cuda.is_built() else ())])

InferenceMode = torch._C._InferenceMode  # torch.inference_mode() is twice as slow to enter.
is_profiling = torch._C._autograd._profiler_enabled


def abort_group(group: Any = None) -> None:
    """Before torch had a function for this, to destroy a group was to abort it."""
    getattr(dist.distributed_c10d, "_abort_process_group", dist.destroy_process_group)(group)
