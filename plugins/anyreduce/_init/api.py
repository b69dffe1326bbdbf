"""anyreduce.init(), and the steps that the adapters share with it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import msgspec
import torch
import torch.distributed as dist

from anyreduce._backends.interface import SingleRank
from anyreduce._devices.placement import (
    DeviceLike,
    make_current,
    parse_device,
    place,
    require_consistent_numbers,
    require_distinct_gpus,
)
from anyreduce._errors import AnyReduceError, BackendError, CollectiveError
from anyreduce._facts import RankFacts
from anyreduce._group import Group
from anyreduce._init.opening import open_group
from anyreduce._options import (
    DEFAULT_TIMEOUT,
    Options,
    TimeoutLike,
    refuse_unknown,
    require_same_options,
)
from anyreduce._plan import Plan, announce_once
from anyreduce._rendezvous.config import RendezvousConfig
from anyreduce._rendezvous.environment import config_from_environment, read_ranks
from anyreduce._rendezvous.rendezvous import join_rendezvous

# How long a rank that cannot start waits for the others, only to tell them why.
_REPORT_TIMEOUT = 10.0


def init(
    backend: str = "auto",
    device: DeviceLike = "auto",
    reduction: str = "auto",
    timeout: TimeoutLike = DEFAULT_TIMEOUT,
    **unknown: object,
) -> Group:
    """Place this process on a device, and join the job's other ranks.

    Reads RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as torchrun sets them.
    Without them, this is a group of one.

    Args:
        backend: "auto", "nccl", "shm" or "gloo". Only "auto" falls back.
        device: "auto" for the best one present, "cpu", "cuda" for one GPU each, one GPU such as
            "cuda:1", "mps" or "xpu".
        reduction: Where sums are made: "auto", "cpu", "first_gpu", "sharded" or "hierarchical".
        timeout: How long to wait for another rank, in seconds or as a timedelta.
    """
    refuse_unknown(unknown, ("backend", "device", "reduction", "timeout"), "anyreduce.init()")
    options, asked = Options.parse(backend, reduction, timeout), parse_device(device)
    rank, local_rank, world_size = read_ranks()

    if world_size == 1:
        group = init_single_rank(options, place(asked, local_rank))
    else:
        config = config_from_environment(rank, world_size, options.timeout)
        placed = functools.partial(place, asked, local_rank)
        group = init_group(options, placed, config, one_gpu_each=asked in ("cuda", "gpu"))
    if group.rank == 0:
        announce_once(group.plan)
    return group


def init_single_rank(options: Options, facts: RankFacts) -> Group:
    """Make a group of one, with no port, no probe, and nothing from torch.distributed."""
    options.with_environment()  # A mistyped variable is an error here too.
    make_current(torch.device(facts.device))
    return Group(Plan("none", "none", (facts,)), SingleRank(), contextlib.ExitStack())


def init_group(
    options: Options,
    find_facts: Callable[[], RankFacts],
    config: RendezvousConfig,
    *,
    one_gpu_each: bool = False,
    monitored: bool = False,
) -> Group:
    """Join the other ranks and open a backend. All get the same Plan, or raise the same error.

    With `monitored`, the backend keeps the rendezvous' PeerMonitor, whichever backend it is.
    """
    try:
        _require_no_default_group()
        options = options.with_environment()
        own = {
            "facts": dataclasses.asdict(find_facts()),
            "asked": str(options),
            "one_gpu_each": one_gpu_each,
        }
    except AnyReduceError as error:
        _report_to_peers(error, config, min(options.timeout, _REPORT_TIMEOUT))
        raise

    with join_rendezvous(config, options.timeout) as rendezvous:
        reports = rendezvous.gather_results(lambda: own)
        require_same_options([report["asked"] for report in reports])
        ranks = [msgspec.convert(report["facts"], RankFacts) for report in reports]
        if any(report["one_gpu_each"] for report in reports):
            require_distinct_gpus(ranks)
        require_consistent_numbers(ranks)
        rendezvous.keep_open = monitored
        return open_group(options, ranks, rendezvous)


def _report_to_peers(error: AnyReduceError, config: RendezvousConfig, timeout: float) -> None:
    def fail() -> None:
        raise error

    with (
        contextlib.suppress(CollectiveError, type(error)),
        join_rendezvous(config, timeout) as rendezvous,
    ):
        rendezvous.gather_results(fail)


def _require_no_default_group() -> None:
    if dist.is_available() and dist.is_initialized():
        raise BackendError(
            f"torch.distributed has a default group already, over {dist.get_backend()}, and "
            "anyreduce opens its own.\nRemove the call to init_process_group(), or close the "
            "earlier group first."
        )
