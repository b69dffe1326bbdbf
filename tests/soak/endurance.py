"""Long use, and opening again and again, must leave a rank holding no more than it did."""

import ctypes
import gc
import logging
import sys
import time
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import anyreduce
from anyreduce._options import REDUCTIONS
from tests.soak.traffic import mix
from tests.support.processes import shared_bytes

SHM = [("shm", reduction) for reduction in REDUCTIONS if reduction != "auto"]
SETTINGS = [*SHM, ("gloo", "cpu")]
ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",  # glibc cannot trim the free memory of other threads' arenas.
    "TORCH_FR_BUFFER_SIZE": "0",  # torch's record of Gloo's latest calls is slow to fill.
    "OMP_NUM_THREADS": "1",
}
MEMORY_NOISE = 2 << 20


class Resources(NamedTuple):
    memory: int
    descriptors: int
    threads: int
    processes: int

    @classmethod
    def now(cls):
        gc.collect()
        own = psutil.Process()
        # A joined thread takes a moment to go, and the launcher's watch opens a file now and then.
        samples = []
        for _ in range(10):
            time.sleep(0.03)
            descriptors = own.num_handles() if sys.platform == "win32" else own.num_fds()
            samples.append((descriptors, own.num_threads(), len(own.children(recursive=True))))
        return cls(memory_of(own) + torch.cuda.memory_allocated(), *map(min, *samples))

    def growth(self):
        return Resources(*(new - old for new, old in zip(Resources.now(), self, strict=True)))

    @property
    def is_a_leak(self):
        return self.memory > MEMORY_NOISE or max(self[1:]) > 0


def memory_of(process):
    if sys.platform != "linux":
        return process.memory_info().rss
    ctypes.CDLL(None).malloc_trim(0)
    # The shared buffer counts whole. Its pages, like torch's code, become resident when used.
    memory = process.memory_info()
    return memory.rss - memory.shared + shared_bytes()


def through_collectives(calls, backend, reduction, device, seed):
    logging.getLogger("anyreduce").setLevel(logging.WARNING)
    with anyreduce.init(backend, device, reduction, timeout=60) as group:
        mix(group, min(calls, 1000), seed)
        before = settled(group, Resources.now)
        mix(group, calls, seed + 1)
        return settled(group, before.growth)


def through_cycles(cycles, device, seed):
    logging.getLogger("anyreduce").setLevel(logging.WARNING)

    def cycle(number):
        backend, reduction = SETTINGS[number % len(SETTINGS)]
        with anyreduce.init(backend, device, reduction, timeout=60) as group:
            mix(group, 20, seed + number)
            dist.barrier(dist.new_group())
            model = group.wrap(torch.nn.Linear(1, 1).to(group.device))
            model(torch.full((1,), 2.0 * group.rank, device=group.device)).backward()
            torch.testing.assert_close(model.module.weight.grad.item(), group.world_size - 1.0)

    for number in range(len(SETTINGS)):
        cycle(number)
    before = Resources.now()
    for number in range(cycles):
        cycle(number)
    return before.growth()


def settled(group, measure):
    """While no rank is closing its end of a connection."""
    group.barrier()
    found = measure()
    group.barrier()
    return found
