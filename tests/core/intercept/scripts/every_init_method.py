"""Opens and destroys the default group in each way that torch has, and prints a sum over it."""

import os
from pathlib import Path

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
sized = {"rank": rank, "world_size": world_size}
address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
ways = {
    "default": {},
    "env": {"backend": dist.Backend.NCCL, "init_method": "env://", "device_id": device},
    "both": {"backend": "cpu:gloo,cuda:nccl"},
    "gloo": {"backend": "gloo"},
    "tcp": {"backend": "nccl", "init_method": f"{address}?rank={rank}&world_size={world_size}"},
    "file": {
        "backend": "nccl",
        "init_method": f"file://{os.environ['RENDEZVOUS_FOLDER']}/a",
        **sized,
    },
    "store": {"backend": "nccl", "store": dist.FileStore("b", world_size), **sized},
}
for name, arguments in ways.items():
    dist.init_process_group(**arguments)
    total = torch.tensor([rank + 1], device=device)
    dist.all_reduce(total, group=dist.new_group(backend="nccl"))
    Path(f"{name}-{rank}.sum").write_text(str(total.item()))
    dist.destroy_process_group()
