"""Asks for NCCL in each way, and for Gloo, and saves all that it can see of its groups."""

import os
import warnings

import regression
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])


def describe(group):
    names = dist.get_backend(group), dist.get_backend_config(group), group.name()
    return [*map(str, names), *map(str, group._device_types), c10d._get_object_coll_device(group)]


def gradients(hook=None):
    model = DistributedDataParallel(regression.make_model(RANK).float().cuda())
    if hook:
        model.register_comm_hook(None, hook)
    regression.loss_on(model, regression.samples()[RANK::2].float().cuda()).backward()
    return model.module[0].bias.grad.tolist()


def compressed_gradients():
    wrapped = default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook)
    return gradients(default_hooks.bf16_compress_hook), gradients(wrapped)


def devices_after_a_load_onto_meta():
    with torch.device("meta"):
        model = torch.nn.BatchNorm1d(4)
    fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(
        model, {} if RANK else torch.nn.BatchNorm1d(4).state_dict(), options=options
    )
    return {name: str(value.device) for name, value in model.state_dict().items()}


def gradient_of_a_gather():
    own = torch.ones(2, device="cuda", requires_grad=True)
    (sum(differentiable.all_gather(own)) * (RANK + 1)).sum().backward()
    return own.grad.tolist()


def mean():
    dist.all_reduce(value := torch.tensor([float(RANK)], device="cuda"), dist.ReduceOp.AVG)
    return value.item()


def objects():
    dist.all_gather_object(found := [None, None], f"from {RANK}")
    return found


def save_in_the_background():
    dcp.async_save({"step": torch.ones(1)}, checkpoint_id="saved").result()


def profilers_backend():
    return str(torch.profiler.profile()._get_distributed_info()["backend"])


OBSERVATIONS = {
    "default group": lambda: describe(dist.group.WORLD),
    **{
        f"new_group({backend})": lambda backend=backend: describe(dist.new_group(backend=backend))
        for backend in (None, "nccl", "gloo")
    },
    "mesh": lambda: describe(init_device_mesh("cuda", (2,)).get_group()),
    "bfloat16": lambda: torch.cuda.nccl.version() >= (2, 10),
    "bad hook": lambda: DistributedDataParallel(torch.nn.Linear(1, 1).cuda()).register_comm_hook(
        0, 0
    ),
    "monitored_barrier": dist.monitored_barrier,
    "no such rank": lambda: dist.new_group([2]),
    "not a tensor": lambda: dist.all_reduce(1),
    "twice": lambda: dist.init_process_group("nccl"),
    "store": lambda: dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])).add(f"{RANK}", 0),
}
for function in (
    *(compressed_gradients, devices_after_a_load_onto_meta, gradient_of_a_gather, mean, objects),
    *(gradients, save_in_the_background, profilers_backend, dist.barrier),
):
    OBSERVATIONS[function.__name__] = function
BEYOND_GLOO = "compressed_gradients", "mean"  # We can, where stock Gloo cannot.

seen = {}
for number, backend in enumerate(["nccl", None, "cpu:gloo,cuda:nccl", "gloo"]):
    os.environ["MASTER_PORT"] = os.environ["PORTS"].split()[number]
    with warnings.catch_warnings(record=True) as caught:
        dist.init_process_group(backend)
    seen[backend, "start"] = torch.cuda.is_initialized(), [str(each.message) for each in caught]
    torch.cuda.set_device(RANK)
    for name, observe in OBSERVATIONS.items():
        if backend == "gloo" and name in BEYOND_GLOO:
            continue
        try:
            seen[backend, name] = observe()
        except Exception as error:
            seen[backend, name] = f"raises {type(error).__name__}"
    dist.destroy_process_group()
torch.save(seen, f"rank-{RANK}.pt")
