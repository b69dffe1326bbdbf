"""Finds the facts of this process and its host. Nothing here starts CUDA."""

import dataclasses
import os
import re
import socket
from pathlib import Path

import torch
import torch.distributed as dist

from anyreduce._devices.masks import CUDA_MASK, Mask, masks_in, visible_under
from anyreduce._devices.nvml import installed

# What cards with no UUID report. HIP makes the bytes of "XX" out of AMD's "GPU-XX".
_NO_UUID = re.compile(r"(GPU-)?(XX|5858)?[0-]*")
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that this process can see."""

    torch_version: str
    cuda_build: bool  # ROCm builds too: torch calls their GPUs "cuda".
    gpu_count: int
    masks: tuple[Mask, ...] = ()  # In the order in which they are applied.
    xpu_count: int = 0
    has_mps: bool = False
    rocm: bool = False
    # Once CUDA has started: nvidia-smi's number for each GPU here, found by its UUID.
    by_uuid: tuple[str, ...] = ()
    mask_is_late: bool = False  # Then `masks` has the one in force, and not the variable's.
    order_is_late: bool = False  # Lightning asks for the bus's order, after CUDA has started.

    def physical_gpu(self, index: int) -> str:
        """Return the driver's own name for the GPU that is `cuda:index` here, as far as known."""
        return self.by_uuid[index] if self.by_uuid else self.id_in_masks(index)

    def id_in_masks(self, index: int) -> str:
        """Return what a mask, or Ray, calls that GPU. CUDA counts from the fastest card."""
        id_ = str(index)
        for mask in reversed(self.masks):
            id_ = {str(position): inner for position, inner in enumerate(mask.ids)}.get(id_, id_)
        return id_

    def variables_in_force(self) -> dict[str, str]:
        """Return what a child process needs beside ours, to see the same GPUs."""
        if self.order_is_late:
            return {_ORDER: "FASTEST_FIRST"}
        exact = {CUDA_MASK: ",".join(self.by_uuid), _ORDER: _BY_BUS}
        return exact if self.mask_is_late else {}


def this_machine() -> Machine:
    masks, by_uuid = masks_in(os.environ, rocm=bool(torch.version.hip)), _numbers_by_uuid()
    shown = tuple(map(str, visible_under(masks, installed().uuids))) if by_uuid else ()
    order_is_late = _is_reordered(shown, by_uuid)
    late = bool(masks and by_uuid) and not (order_is_late or _could_show(shown, by_uuid))
    return Machine(
        torch_version=str(torch.__version__),
        cuda_build=torch.backends.cuda.is_built(),
        gpu_count=count_gpus(),
        masks=(Mask(CUDA_MASK, ",".join(by_uuid)),) if late else masks,
        xpu_count=torch.xpu.device_count(),
        has_mps=torch.backends.mps.is_available(),
        rocm=bool(torch.version.hip),
        by_uuid=by_uuid,
        mask_is_late=late,
        order_is_late=order_is_late,
    )


def count_gpus() -> int:
    # On Windows torch does not find NVML, and starts the driver to count. That fixes the mask.
    if torch.version.cuda and not torch.cuda.is_initialized() and (uuids := installed().uuids):
        masks = masks_in(os.environ, rocm=False)
        if not any(mask.value.startswith("MIG-") for mask in masks):
            return len(visible_under(masks, uuids))
    try:
        count = torch.cuda.device_count()
    except (ValueError, RuntimeError):  # torch refuses some masks. The Mask will say why.
        return 0
    # Older torch goes by the variable even after CUDA has read another value.
    return min(count, torch._C._cuda_getDeviceCount()) if torch.cuda.is_initialized() else count


def uuid_of(properties: object) -> str | None:
    uuid = str(getattr(properties, "uuid", ""))
    return None if _NO_UUID.fullmatch(uuid) else uuid


def _numbers_by_uuid() -> tuple[str, ...]:
    if not (torch.version.cuda and torch.cuda.is_initialized()) or torch.cuda._is_in_bad_fork():
        return ()
    here = map(torch.cuda.get_device_properties, range(count_gpus()))
    uuids, known = [f"GPU-{uuid_of(properties)}" for properties in here], installed().uuids
    return tuple(str(known.index(uuid)) for uuid in uuids) if set(uuids) <= set(known) else ()


def _is_reordered(shown: tuple[str, ...], numbers: tuple[str, ...]) -> bool:
    """Whether these are the cards that the variables show, but not in the order of the bus."""
    same_cards = shown != numbers and sorted(shown) == sorted(numbers)
    return same_cards and os.environ.get(_ORDER) == _BY_BUS and not installed().known_alike


def _could_show(shown: tuple[str, ...], numbers: tuple[str, ...]) -> bool:
    same_order = installed().known_alike or os.environ.get(_ORDER) == _BY_BUS
    # Where the orders may differ, only the count can show a change.
    return shown == numbers if same_order else len(shown) == len(numbers)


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
    libraries = {"nccl": dist.is_nccl_available(), "gloo": dist.is_gloo_available()}
    return ("distributed", *(name for name, present in libraries.items() if present))
