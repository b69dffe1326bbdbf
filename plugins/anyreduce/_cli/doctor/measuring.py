"""A child process of doctor's, which measures the GPUs that work: TIMEOUT DEVICE..."""

import contextlib
import ctypes
import dataclasses
import faulthandler
import sys
import time
from collections.abc import Sequence

import torch

from anyreduce._cli.doctor.findings import Card
from anyreduce._process.child import report_to_parent
from anyreduce._split.cards import free_bytes, speeds_of

_SIZES = [1 << power for power in range(18, 27, 2)]  # Up to 64 MiB: WSL2 can pin little.
_LONG_ENOUGH, _ROUNDS = 0.005, 5
_ASYNC_ENGINE_COUNT = 40  # A CUdevice_attribute.


def _measure(devices: Sequence[str]) -> list[Card]:
    gpus, speeds = tuple(map(torch.device, devices)), None
    with contextlib.suppress(RuntimeError):  # Another program may have filled a GPU.
        speeds = speeds_of(gpus, torch.float32) if gpus[1:] else None
    return [
        Card(
            str(gpu),
            memory_bytes=torch.cuda.get_device_properties(gpu).total_memory,
            speed=round(speeds[position], 2) if speeds else None,
            copy_bytes_per_second=_copy_rate(gpu),
            copy_engines=_copy_engines(gpu),
        )
        for position, gpu in enumerate(gpus)
    ]


def _copy_rate(gpu: torch.device) -> int | None:
    """Time a copy from pinned memory and one back, which is the way that shm's data takes."""
    rate = None
    with contextlib.suppress(RuntimeError), torch.cuda.device(gpu):
        for size in (each for each in _SIZES if 2 * each < free_bytes(gpu)):
            on_host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
            on_gpu = on_host.to(gpu)
            seconds = min(_there_and_back(on_host, on_gpu) for _ in range(_ROUNDS))
            rate = round(2 * size / seconds)
            if seconds >= _LONG_ENOUGH:
                break
    return rate


def _there_and_back(on_host: torch.Tensor, on_gpu: torch.Tensor) -> float:
    started = time.perf_counter()
    on_gpu.copy_(on_host)
    on_host.copy_(on_gpu)
    return time.perf_counter() - started


def _copy_engines(gpu: torch.device) -> int | None:
    """Ask NVIDIA's driver, since torch does not show them."""
    if not torch.version.cuda:
        return None
    handle, engines = ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuDeviceGet(ctypes.pointer(handle), gpu.index) or driver.cuDeviceGetAttribute(
        ctypes.pointer(engines), _ASYNC_ENGINE_COUNT, handle
    )
    return None if failed else engines.value


if __name__ == "__main__":
    faulthandler.dump_traceback_later(2 * float(sys.argv[1]), exit=True)  # If doctor is killed.
    for card in _measure(sys.argv[2:]):
        report_to_parent(dataclasses.asdict(card))
