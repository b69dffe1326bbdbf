"""Finds ranks that crowd onto one GPU while another is idle. It imports torch only in a rank.

Under `anyreduce run -n`, ranks that do so, or share GPUs through DataParallel, and open no group
are stopped: each would train by itself, and write the same files. Ranks in a group get a note.
"""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from anyreduce._devices.masks import masks_in, visible_under
from anyreduce._devices.nvml import installed
from anyreduce._errors import PlacementError
from anyreduce._log import announce, name_ranks
from anyreduce._process.job import EXITS_VARIABLE, JOINED, is_marked, load_records, save_record

if TYPE_CHECKING:
    import torch

# The GPUs that the launcher saw. A script may hide some from itself.
GPUS_VARIABLE = "ANYREDUCE_JOB_GPUS"
_TAKE_OWN_GPU = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'

_has_data_parallel = False


@dataclasses.dataclass
class GpuUse:
    """The physical GPUs that a rank has `used`, and how many its host has `available` to it."""

    rank: int
    host: str
    used: list[str]
    available: int
    has_distributed: bool
    has_data_parallel: bool = False


def variables_to_watch() -> dict[str, str]:
    return {
        GPUS_VARIABLE: str(len(visible_under(masks_in(os.environ, rocm=False), installed().uuids)))
    }


def note_data_parallel() -> None:
    global _has_data_parallel
    _has_data_parallel = True


def check_at_first_step() -> None:
    """Until a script trains, it may yet open its group."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    @functools.cache
    def check() -> None:
        if report_use():
            require_no_separate_copies(os.environ[EXITS_VARIABLE], int(os.environ["WORLD_SIZE"]))

    def before_step(*_: object) -> None:
        if not torch.compiler.is_compiling():
            check()

    register_optimizer_step_pre_hook(before_step)


def report_use() -> bool:
    """Tell the job which GPUs this rank has used, and return whether there are any."""
    import torch

    if is_marked(os.environ[EXITS_VARIABLE], JOINED) or not torch.cuda.is_initialized():
        return False
    gpus = range(torch.cuda.device_count())
    use = _use_of(int(os.environ["RANK"]), filter(torch.cuda.max_memory_allocated, gpus))
    save_record(os.environ[EXITS_VARIABLE], use.rank, use)
    return bool(use.used)


def require_no_separate_copies(folder: str, ranks: int) -> None:
    """Raise if the reports so far prove it."""
    uses = [] if is_marked(folder, JOINED) else load_records(folder, GpuUse)
    silent = ranks - len({use.rank for use in uses})
    if not (crowding := _describe_crowding(uses, silent) or _describe_copies(uses)):
        return
    together = (
        "To train one model on all GPUs, the script needs DistributedDataParallel, or "
        if uses[0].has_distributed
        else "This torch has no torch.distributed, so to train one model on all GPUs, use "
    )
    raise PlacementError(
        f"{crowding}, and no rank has opened a group. So each runs the whole script by itself, and "
        f"would write the same files.\nTo run it once, leave out -n. {together}`group = "
        f"anyreduce.init()` with `group.wrap(model)`. For separate jobs, call {_TAKE_OWN_GPU}."
    )


def note_if_crowded(
    store: "torch.distributed.Store", rank: int, ranks: int, device: "torch.device"
) -> None:
    """Each rank of a group calls this once. None waits, and the last one speaks."""
    store.set(f"anyreduce/gpus/{rank}", msgspec.json.encode(_use_of(rank, [device.index])).decode())
    if store.add("anyreduce/gpus", 1) == ranks:
        texts = (store.get(f"anyreduce/gpus/{each}") for each in range(ranks))
        uses = [msgspec.json.decode(text, type=GpuUse) for text in texts]
        for host in dict.fromkeys(use.host for use in uses):
            if crowding := _describe_crowding([use for use in uses if use.host == host], 0):
                announce(
                    f"anyreduce: {crowding}. The results are right, but slow. To give each rank "
                    f"its own GPU, call {_TAKE_OWN_GPU} before the script uses one."
                )


def _describe_crowding(uses: Sequence[GpuUse], silent: int) -> str | None:
    """Each of the `silent` ranks, which have not reported, may yet take an idle GPU."""
    users = defaultdict(set)
    for use in uses:
        for gpu in use.used:
            users[gpu].add(use.rank)
    # Such a rank may still have touched GPU 0, as to load a checkpoint.
    with_own_gpu = {rank for ranks in users.values() if len(ranks) == 1 for rank in ranks}
    for gpu, all_ranks in users.items():
        if (
            len(ranks := all_ranks - with_own_gpu) > 1
            and max(use.available for use in uses) > len(users) + silent
        ):
            return f"{name_ranks(ranks)} share GPU {gpu} while another GPU is idle"
    return None


def _describe_copies(uses: Sequence[GpuUse]) -> str | None:
    users = defaultdict(set)
    for use in (each for each in uses if each.has_data_parallel and each.used[1:]):
        users[" and ".join(use.used)].add(use.rank)
    shared = ((gpus, ranks) for gpus, ranks in users.items() if len(ranks) > 1)
    return next((f"{name_ranks(r)} each run DataParallel on GPUs {g}" for g, r in shared), None)


def _use_of(rank: int, indices: Iterable[int]) -> GpuUse:
    from anyreduce._devices.discovery import built_with, host_id, this_machine

    machine = this_machine()
    available = max(machine.gpu_count, int(os.environ.get(GPUS_VARIABLE, 0)))
    used = list(map(machine.physical_gpu, indices))
    return GpuUse(rank, host_id(), used, available, bool(built_with()), _has_data_parallel)
