"""In detectron2's manner: it spawns its ranks, and has a group for the host and one for objects."""

import socket
from datetime import timedelta

import regression
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel


def work(rank, world_size, url):
    assert torch.cuda.is_available()
    dist.init_process_group(
        backend="NCCL",
        init_method=url,
        world_size=world_size,
        rank=rank,
        timeout=timedelta(minutes=30),
    )
    host_group = dist.new_group(list(range(world_size)))
    local_rank = dist.get_rank(host_group)
    torch.cuda.set_device(local_rank)
    dist.barrier(device_ids=[local_rank] if dist.get_backend() == dist.Backend.NCCL else None)

    model = regression.make_model(rank).cuda()
    model = DistributedDataParallel(model, device_ids=[local_rank], broadcast_buffers=False)
    regression.train(model, regression.samples()[rank::world_size].cuda())

    side_group = dist.new_group(backend="gloo")
    greetings = [None] * dist.get_world_size(side_group)
    dist.all_gather_object(greetings, f"from {rank}", group=side_group)
    dist.monitored_barrier(side_group, timeout=timedelta(minutes=5))
    on_host = torch.tensor([rank + 1.0]).cuda()
    dist.all_reduce(on_host, group=host_group)
    regression.save(model, rank, greetings=greetings, on_host=on_host.item())


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    gpus = torch.cuda.device_count()
    mp.start_processes(work, (gpus, f"tcp://127.0.0.1:{port}"), nprocs=gpus)
