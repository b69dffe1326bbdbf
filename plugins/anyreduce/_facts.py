"""What is true of this process and its host: plain, frozen data that JSON can carry."""

import dataclasses
import os
import socket
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from anyreduce._masks import Mask


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that this process can see."""

    torch_version: str
    cuda_build: bool  # ROCm builds too: torch calls their GPUs "cuda".
    gpu_count: int
    masks: tuple[Mask, ...] = ()  # In the order in which they are applied.
    xpu_count: int = 0
    has_mps: bool = False

    @classmethod
    def here(cls) -> "Machine":
        """Makes no CUDA context."""
        return cls(
            torch_version=str(torch.__version__),
            cuda_build=torch.backends.cuda.is_built(),
            gpu_count=torch.cuda.device_count(),
            masks=_masks(),
            xpu_count=torch.xpu.device_count(),
            has_mps=torch.backends.mps.is_available(),
        )

    def physical_gpu(self, index: int) -> str:
        """What the driver's own tools call the GPU that is `cuda:index` here."""
        id_ = str(index)
        for mask in reversed(self.masks):
            if id_.isdigit() and int(id_) < len(mask.ids):
                id_ = mask.ids[int(id_)]
        return id_


@dataclasses.dataclass(frozen=True)
class RankFacts:
    """Where one rank runs, and what its torch was built with."""

    host: str
    device: str
    physical_gpu: str | None = None
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    note: str | None = None  # Why "auto" took the CPU.
    host_id: str = ""  # Equal for ranks that can share memory and local sockets.
    built_with: tuple[str, ...] = ()  # Of "distributed", "nccl" and "gloo".

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RankFacts":
        return cls(**{**fields, "built_with": tuple(fields["built_with"])})

    @property
    def gpu_identity(self) -> tuple[str, str | None]:
        return self.host_id, self.gpu_uuid or self.physical_gpu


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


def _masks() -> tuple[Mask, ...]:
    variables = ["CUDA_VISIBLE_DEVICES"]
    if torch.version.hip:
        inner = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else variables[0]
        variables = ["ROCR_VISIBLE_DEVICES", inner]
    return tuple(Mask(name, os.environ[name]) for name in variables if name in os.environ)
