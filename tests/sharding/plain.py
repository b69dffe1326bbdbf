"""Sharded training as in PyTorch's tutorials. It knows nothing of anyreduce.

Each way trains, saves, loads into a model that starts elsewhere, and trains on. As a script, for
torchrun, it takes the names of the ways.
"""

import contextlib
import functools
import os
import sys
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.fsdp import (  # Where every supported torch has them.
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

STEPS = 6
FSDP2_RUNS_ON_CPUS = hasattr(fsdp, "fully_shard")  # From the release that made it public.


def make_model(seed, dtype=torch.float64):
    """Its odd sizes make for padded shards. torch cannot load an empty one into FSDP1."""
    torch.manual_seed(seed)
    layers = nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 3)
    return nn.Sequential(*layers).to(dtype)


def make_optimizer(model):
    return torch.optim.Adam(model.parameters(), 0.05, foreach=False)


def batches():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(STEPS, 12, 8, dtype=torch.float64, generator=generator)


def loss_on(model, batch):
    return nn.functional.mse_loss(model(batch[:, :5]).to(batch.dtype), batch[:, 5:])


def train(model, optimizer, batches):
    for batch in batches:
        loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def one_process():
    train(model := make_model(0), make_optimizer(model), batches())
    return model.state_dict()


def mesh_of(device):
    return init_device_mesh(device.type, (dist.get_world_size(),))


def fsdp1(model, device, **options):
    policy = ModuleWrapPolicy([nn.Linear])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=device, use_orig_params=True, **options
    )


def fsdp1_on_a_mesh(model, device):
    """Its state is then DTensors. async_save() cannot copy the ShardedTensors of the other."""
    return fsdp1(model, device, device_mesh=mesh_of(device))


def fsdp2(model, device, **options):
    mesh = mesh_of(device)
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, device):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model.to(device), mesh_of(device), plan)


@contextlib.contextmanager
def full(state, path):
    """One file, which only rank 0 writes and reads."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = get_state_dict(*state, options=options)
    if dist.get_rank() == 0:
        torch.save(whole, path)
    yield


@contextlib.contextmanager
def sharded(state, path):
    dcp.save(as_dict(state), checkpoint_id=path)
    yield


@contextlib.contextmanager
def in_background(state, path):
    """Rank 0's save starts during training, and the others' after it, as on a busy machine."""
    trained = threading.Event()

    class Late(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            assert dist.get_rank() == 0 or trained.wait(60)
            return super().create_local_plan()

    saving = dcp.async_save(as_dict(state), checkpoint_id=path, planner=Late())
    try:
        yield
    finally:
        trained.set()
    saving.result()


def as_dict(state):
    return dict(zip(("model", "optimizer"), get_state_dict(*state), strict=True))


def load(state, path, is_full):
    if is_full:
        model, optimizer = torch.load(path) if dist.get_rank() == 0 else ({}, {})
    else:
        dcp.load(saved := as_dict(state), checkpoint_id=path)
        model, optimizer = saved.values()
    options = StateDictOptions(full_state_dict=is_full, broadcast_from_rank0=is_full)
    set_model_state_dict(state[0], model, options=options)
    set_optimizer_state_dict(*state, optimizer, options=options)


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
WAYS = {
    "fsdp1-full": (fsdp1, full),
    "fsdp1-sharded": (fsdp1, sharded),
    "fsdp1-background": (fsdp1_on_a_mesh, in_background),
    "fsdp1-offload": (functools.partial(fsdp1, cpu_offload=fsdp.CPUOffload(True)), sharded),
    "fsdp2-full": (fsdp2, full),
    "fsdp2-sharded": (fsdp2, sharded),
    "fsdp2-background": (fsdp2, in_background),
    "fsdp2-offload": (functools.partial(fsdp2, offload_policy=CPUOffloadPolicy()), sharded),
    "fsdp2-bfloat16": (functools.partial(fsdp2, mp_policy=BFLOAT16), sharded),
    "tensor-parallel": (tensor_parallel, sharded),
}


def run(way, device):
    """Return the weights of the run that went on after its save, and of the one that resumed."""
    shard, saving = WAYS[way]
    dtype = torch.float32 if "bfloat16" in way else torch.float64
    data = batches().to(device, dtype)
    if shard is not tensor_parallel:
        data = data[:, dist.get_rank() :: dist.get_world_size()]
    before, after = data.chunk(2)
    first, second = (shard(make_model(seed, dtype), device) for seed in (0, 1))
    first, second = (first, make_optimizer(first)), (second, make_optimizer(second))

    train(*first, before)
    with saving(first, way):
        train(*first, after)
    dist.barrier()
    load(second, way, is_full=saving is full)
    train(*second, after)

    return whole_weights(first[0]), whole_weights(second[0])


def whole_weights(model):
    found = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name: value.cpu() for name, value in found.items()}


if __name__ == "__main__":
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("cpu:gloo,cuda:nccl")
    results = {way: run(way, device) for way in sys.argv[1:]}
    torch.save(results, f"rank-{dist.get_rank()}.pt")
    dist.destroy_process_group()
