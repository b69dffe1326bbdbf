"""The machines that tests run on: real GPUs where there are enough, else simulated ones."""

import dataclasses
import functools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

SIMGPU = Path(__file__).parents[1] / "rigs" / "simgpu" / "simgpu"
_ONLY_SIMULATED = ("old_driver", "cards", "nvml", "counting_starts_driver", "memory", "when_full")
_ONLY_SIMULATED += ("speed", "link_rate", "pinned_limit", "peer_copies", "lanes", "wddm")


@dataclasses.dataclass(frozen=True)
class Host:
    """What a test needs. The fields are simgpu's options, and None is for whatever is there."""

    gpus: int = 0
    nccl: str | None = None
    gloo: str | None = None
    distributed: bool = True
    mask: str | None = None
    nccl_cure: str | None = None
    old_driver: bool = False
    can_pin: bool = True
    cards: str | None = None
    nvml: str | None = None
    counting_starts_driver: bool = False
    memory: str | None = None
    when_full: str | None = None
    speed: str | None = None
    link_rate: str | None = None
    pinned_limit: str | None = None
    peer_copies: str | None = None
    lanes: str | None = None
    wddm: bool = False

    def __str__(self):
        changed = (
            f"{field.name}={getattr(self, field.name)}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        )
        return ",".join(changed) or "cpu"

    def launcher(self):
        """The start of a command that runs on such a machine, and variables to go with it."""
        if self.is_this_one():
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(self.gpus))))
            first = ",".join(visible.split(",")[: self.gpus]) or "-1"
            return [], {"CUDA_VISIBLE_DEVICES": self.mask or first}
        require_simgpu(f"this machine is not {self}")
        options = [f"--gpus={self.gpus}"] + ([] if self.distributed else ["--no-distributed"])
        options += [f"--nccl={self.nccl or 'working'}", f"--gloo={self.gloo or 'working'}"]
        options += [] if self.can_pin else ["--no-host-register"]
        for name in ("nccl_cure", *_ONLY_SIMULATED):
            if value := getattr(self, name):
                options.append(f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}")
        return [sys.executable, str(SIMGPU), *options], {"CUDA_VISIBLE_DEVICES": self.mask}

    def is_this_one(self):
        real = _this_machine()
        return (
            (real.gpus == self.gpus if self.mask else real.gpus >= self.gpus)
            and self.nccl in (None, real.nccl)
            and self.gloo in (None, real.gloo)
            and self.distributed == real.distributed
            and not any(getattr(self, name) for name in _ONLY_SIMULATED)
            and self.can_pin
        )


@functools.cache
def _this_machine():
    dist, gpus = torch.distributed, torch.cuda.device_count()
    if not dist.is_available():
        return Host(gpus, "absent", "absent", distributed=False)
    try:
        dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")
        gloo = "working"
    except RuntimeError:
        gloo = "no-transport"
    return Host(gpus, "working" if dist.is_nccl_available() else "absent", gloo)


CPU = Host()
# With no torch.distributed, unless there is a real GPU: a real torch cannot have it taken away.
ONE_GPU = Host(1, distributed=torch.cuda.device_count() > 0 and torch.distributed.is_available())


def unavailable(reason):
    """On Linux, CI can run everything, so there a skip is a failure."""
    if os.environ.get("CI") and sys.platform == "linux":
        pytest.fail(f"cannot be skipped in CI: {reason}")
    pytest.skip(reason)


def require_simgpu(need):
    if obstacle := _obstacle_to_simgpu():
        unavailable(f"{need}, and simgpu needs {obstacle}")


@functools.cache
def _obstacle_to_simgpu():
    if sys.platform != "linux":
        return "Linux"
    if not torch.__version__.startswith("2.13.") or torch.version.cuda or torch.version.hip:
        return f"the CPU build of torch 2.13, not {torch.__version__}"
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "a C++ compiler"
    return None


def physical_gpu(device):
    """Which GPU `device` really is, found without anyreduce's help."""
    if "SIMGPU_LIBRARY" in os.environ:
        import simgpu

        return str(simgpu.physical_id(device))
    import pynvml

    pynvml.nvmlInit()
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return str(pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)))


def placement(module):
    """The physical GPUs, or the other devices, that a module's parameters are on."""
    devices = {parameter.device for parameter in module.parameters()}
    return {f"GPU {physical_gpu(d)}" if d.type == "cuda" else d.type for d in devices}


def weights(module):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in module.parameters()])


# Two GPUs in each state of health: what auto must pick, and what it must say against NCCL.
TWO_GPU_HOSTS = [
    (Host(2, nccl="working"), "nccl", None),
    (Host(4, nccl="absent", gloo="no-transport", mask="3,1"), "shm", "built without NCCL"),
    (Host(2, nccl="broken"), "shm", "unhandled system error"),
    (Host(2, nccl="hangs"), "shm", "hung for 3 s"),
    (Host(2, nccl="corrupts"), "shm", "wrong values"),
    (Host(2, distributed=False), "shm", "built without torch.distributed"),
]
# To an adapter, one fault that the probe finds is as any other.
ADAPTER_HOSTS = [case for case in TWO_GPU_HOSTS if case[0].nccl not in ("broken", "hangs")]


def expected_gpus(host):
    return (host.mask or "0,1").split(",")
