"""Keeps its first group, and so torch's listener, alive. It uses its second until the very end."""

import atexit
import os
from pathlib import Path

import torch
import torch.distributed as dist


def add_up(name, group=None):
    total = torch.tensor([dist.get_rank() + 1]).cuda()
    dist.all_reduce(total, group=group)
    Path(f"{name}-{dist.get_rank()}.sum").write_text(str(total.item()))


atexit.register(add_up, "at-exit")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("gloo")
add_up("subgroup", kept := dist.new_group(backend="nccl"))
dist.destroy_process_group()
dist.init_process_group("nccl")
add_up("second")
