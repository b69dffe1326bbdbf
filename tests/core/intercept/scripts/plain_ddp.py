"""As in PyTorch's tutorials, for torchrun. The arguments go to init_process_group."""

import json
import os
import sys

import regression
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group(**json.loads(sys.argv[1]))
rank, world_size = dist.get_rank(), dist.get_world_size()

model = DistributedDataParallel(regression.make_model(rank).to(device))
regression.train(model, regression.samples()[rank::world_size].to(device))
dist.barrier()
regression.save(model, rank, backend=dist.get_backend(), group=dist.group.WORLD.name())
dist.destroy_process_group()
