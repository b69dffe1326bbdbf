"""What tests may ask the simulator. Most of it works only under the simgpu launcher."""

import ctypes
import functools
import os
import struct

# The layout of the counter table in cards.h.
_FIELDS = ("ops", "host_to_device", "device_to_host", "peer_copies", "duplex_copies", "syncs")
_FIELDS += ("bytes_allocated", "bytes_reserved", "bytes_spilled", "bytes_sent", "bytes_received")
_FIELDS += ("contexts",)
_ROW = struct.Struct(f"{len(_FIELDS)}q")


@functools.cache
def _library():
    library = ctypes.CDLL(os.environ["SIMGPU_LIBRARY"])
    library.simgpu_counters.restype = ctypes.c_void_p
    library.simgpu_peak_bytes.restype = library.simgpu_bytes_in_use.restype = ctypes.c_int64
    library.simgpu_forked_after_use.restype = library.simgpu_has_context.restype = ctypes.c_bool
    library.simgpu_is_capturing.restype = ctypes.c_bool
    return library


def _installed() -> int:
    return int(os.environ["SIMGPU_COUNT"])


def _memory(physical: int) -> int:
    return int(os.environ["SIMGPU_SPECIFICATIONS"].split()[3 * physical])


def _free_memory(physical: int) -> int:
    return max(_memory(physical) - _library().simgpu_bytes_in_use(physical), 0)


def _name(physical: int) -> str:
    return f"simgpu {physical}" if os.getenv("SIMGPU_CARDS") == "unlike" else "simgpu"


def _uuid(physical: int) -> str:
    if os.getenv("SIMGPU_CARDS") == "no-uuid":  # The bytes of "XX", as HIP reads "GPU-XX".
        return "58580000-0000-0000-0000-000000000000"
    return f"5171a9b0-0000-0000-0000-{physical:012d}"


def _parse(table: bytes) -> list[dict[str, int]]:
    return [dict(zip(_FIELDS, row, strict=True)) for row in _ROW.iter_unpack(table)]


def physical_id(device=None) -> int:
    """Which installed GPU `device` is, once CUDA_VISIBLE_DEVICES has been applied."""
    import torch

    torch.cuda.init()
    index = torch.cuda._get_device_index(device, optional=True)
    if index not in range(_library().simgpu_device_count()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _library().simgpu_physical_id(index)


def counters() -> list[dict[str, int]]:
    """This process's running totals, indexed by physical id."""
    import torch  # noqa: F401 (loads the library in the right order)

    return _parse(ctypes.string_at(_library().simgpu_counters(), _ROW.size * _installed()))


def counters_by_process(folder=None) -> dict[int, list[dict[str, int]]]:
    """counters() of each process, live or dead, that has used a device. `folder` is --stats."""
    found = {}
    for entry in os.scandir(folder or os.environ["SIMGPU_STATS"]):
        if entry.name.endswith(".counters"):
            with open(entry, "rb") as file:
                found[int(entry.name.split(".")[0])] = _parse(file.read())
    return found
