"""Trains the model of `anyreduce test` through launch() and init(): by DDP, a comm hook or FSDP."""

from collections.abc import Callable

import torch.distributed as dist
from torch import nn

from anyreduce._cli.verify.results import COMM_HOOK, FSDP, PYTORCH
from anyreduce._ddp import parity
from anyreduce._group import Group
from anyreduce._init.api import init
from anyreduce._launch.api import launch
from anyreduce._plan import Plan
from anyreduce._versions import TORCH


def train(name: str, device: str, ranks: int) -> tuple[Plan, list[parity.Trained]]:
    if name != PYTORCH and not dist.is_available():
        raise parity.NotApplicable("This torch has no torch.distributed.")
    if name != PYTORCH and device == "xpu":
        raise parity.NotApplicable("It needs CUDA GPUs, or CPUs.")
    if name == FSDP and not TORCH.is_at_least("2.6"):
        raise parity.NotApplicable("The check uses fully_shard(), from torch 2.6.")
    call = name, device
    results = launch(_train_one, ranks, args=call) if ranks > 1 else [_train_one(*call)]
    return results[0][0], [trained for _, trained in results]


def _train_one(name: str, device: str) -> tuple[Plan, parity.Trained]:
    with init(device=device, timeout=parity.TIMEOUT) as group:
        model = parity.make_model().to(group.device)
        before, batch = parity.weights_of(model), parity.share(group.rank, group.world_size)
        parity.train(_WRAPS[name](group, model), batch.to(group.device))
        return group.plan, parity.Trained.of(model, before)


def _with_a_comm_hook(group: Group, model: nn.Module) -> nn.Module:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    wrapper = group.wrap(model)
    assert isinstance(wrapper, nn.parallel.DistributedDataParallel)
    wrapper.register_comm_hook(None, fp16_compress_hook)
    return wrapper


def _sharded(group: Group, model: nn.Module) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for parameter in model.parameters():
        group.broadcast(parameter.detach())
    mesh = init_device_mesh(group.device.type, (group.world_size,))
    for module in (*(each for each in model.children() if isinstance(each, nn.Linear)), model):
        fully_shard(module, mesh=mesh)
    return model


_WRAPS: dict[str, Callable[[Group, nn.Module], nn.Module]] = {
    PYTORCH: Group.wrap,
    COMM_HOOK: _with_a_comm_hook,
    FSDP: _sharded,
}
