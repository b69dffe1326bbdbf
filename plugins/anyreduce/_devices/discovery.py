"""Finds the facts of this process and its host. Nothing here starts CUDA."""

import dataclasses
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist

from anyreduce._devices.masks import Mask, masks_in


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that this process can see."""

    torch_version: str
    cuda_build: bool  # ROCm builds too: torch calls their GPUs "cuda".
    gpu_count: int
    masks: tuple[Mask, ...] = ()  # In the order in which they are applied.
    xpu_count: int = 0
    has_mps: bool = False

    def physical_gpu(self, index: int) -> str:
        """Return the driver's own name for the GPU that is `cuda:index` here."""
        id_ = str(index)
        for mask in reversed(self.masks):
            id_ = {str(position): inner for position, inner in enumerate(mask.ids)}.get(id_, id_)
        return id_


def this_machine() -> Machine:
    return Machine(
        torch_version=str(torch.__version__),
        cuda_build=torch.backends.cuda.is_built(),
        gpu_count=count_gpus(),
        masks=masks_in(os.environ, rocm=bool(torch.version.hip)),
        xpu_count=torch.xpu.device_count(),
        has_mps=torch.backends.mps.is_available(),
    )


def count_gpus() -> int:
    try:
        return torch.cuda.device_count()
    except ValueError:  # torch cannot read a lone sign in the mask. The Mask will say so.
        return 0


def host_id() -> str:
    # Containers can share a host name and a kernel, and still not reach each other's sockets.
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def built_with() -> tuple[str, ...]:
    if not dist.is_available():
        return ()
    parts = {
        "distributed": True,
        "nccl": dist.is_nccl_available(),
        "gloo": dist.is_gloo_available(),
    }
    return tuple(name for name, present in parts.items() if present)
