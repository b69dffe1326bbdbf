"""The few calls of NVML that list the simulated GPUs. It shadows the real binding."""

import os
import types

import simgpu


class NVMLError(Exception):
    pass


def _text(value):
    return value.encode() if os.environ["SIMGPU_NVML"] == "bytes" else value


def nvmlInit():
    if not simgpu._installed() or os.environ["SIMGPU_CARDS"] == "no-uuid":
        raise NVMLError("Driver Not Loaded")


def nvmlShutdown():
    pass


def nvmlSystemGetDriverVersion():
    return _text(os.environ["SIMGPU_DRIVER"])


nvmlDeviceGetCount = simgpu._installed
nvmlDeviceGetHandleByIndex = int


def nvmlDeviceGetName(index):
    if os.environ["SIMGPU_NVML"] == "garbled-names":
        return b"\xf8\x95".decode()
    return _text(simgpu._name(index))


def nvmlDeviceGetMemoryInfo(index):
    import torch  # noqa: F401 (loads the library in the right order)

    total, free = simgpu._memory(index), simgpu._free_memory(index)
    return types.SimpleNamespace(total=total, used=total - free, free=free)


def nvmlDeviceGetUUID(index):
    return _text(f"GPU-{simgpu._uuid(index)}")
