"""Tries NCCL for a script, and opens a backend of ours where that, or Gloo, has failed."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Sequence
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from anyreduce._backends.registry import NCCL
from anyreduce._c10d.default_group import closer_of_default_group, offering
from anyreduce._c10d.stand_ins import Call, libraries_by_device, open_in_place
from anyreduce._devices.discovery import built_with, host_id, this_machine
from anyreduce._errors import BackendError, CollectiveError
from anyreduce._facts import RankFacts
from anyreduce._group import Group, lifetime_of
from anyreduce._init.opening import open_first_working
from anyreduce._init.probe.cache import Probe
from anyreduce._init.probe.runner import probe_timeout
from anyreduce._intercept.checking import check_at_first_use, check_now
from anyreduce._intercept.idle_gpus import note_if_crowded
from anyreduce._intercept.stores import keep_listening
from anyreduce._log import announce, keep_lines_whole, summarize
from anyreduce._options import Options
from anyreduce._patch import Stock
from anyreduce._process.serving import after_the_script, is_serving
from anyreduce._rendezvous.config import WHOLE_JOB, RendezvousConfig
from anyreduce._rendezvous.environment import job_token
from anyreduce._rendezvous.rendezvous import Rendezvous, join_rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK, outward_address
from anyreduce._torch.private import abort_group


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of torch's helper that all ranks have come to, with a store that has no old keys."""

    stock: Stock | None  # None if that helper is the caller, and wants a group of ours.
    call: Call
    options: Options
    on_one_host: bool


def open_nccl_or_ours(request: Request, fault: str | None) -> Any:
    """Return what the helper would. With a `fault`, NCCL is not tried. All ranks agree."""
    call, timeout = request.call, request.options.timeout
    store, rank, size = call["store"], call["group_rank"], call["group_size"]
    if size == 1:
        config = RendezvousConfig.listening(1, LOOPBACK)
    else:
        address = LOOPBACK if request.on_one_host else _address_of_rank_0(store, rank)
        secret, names = job_token(on_one_host=request.on_one_host), call["global_ranks_in_group"]
        config = RendezvousConfig.through_store(
            store, rank, size, address, secret, timeout, names or WHOLE_JOB
        )
    with join_rendezvous(config, timeout) as rendezvous:
        ranks, chosen = _gather_facts(call.get("device_id"), rendezvous)
        outcome = fault or NCCL.objection(ranks) or _try_nccl(request, ranks, chosen, rendezvous)
        if isinstance(outcome, str):
            return _open_ours(request, outcome, ranks, rendezvous)
        return outcome


def _try_nccl(
    request: Request, ranks: Sequence[RankFacts], chosen: bool, rendezvous: Rendezvous
) -> str | tuple[Any, Any]:
    """Return stock's group and store, or the reason against NCCL."""
    probe = Probe(NCCL, ranks, rendezvous)
    failure, conclusive = probe.result()
    # A check at the first collective only backs the probe up: it cannot see calls from C++.
    if failure and (conclusive or (len(ranks) > 1 and not chosen)):
        return failure
    if failure and rendezvous.rank == 0:  # The GPUs are busy or full.
        announce(
            f"anyreduce: NCCL is checked in the script's own process, since {failure}. "
            "If it hangs, set ANYREDUCE_BACKEND=shm."
        )
    assert request.stock
    group, store = request.stock(**request.call)
    if len(ranks) > 1 and not chosen:
        check_at_first_use(group)
    elif len(ranks) > 1 and (failure := _fault_of(group, ranks, rendezvous)):
        probe.forget()
        c10d._world.pg_group_ranks[group] = {}  # Its caller would have set this.
        abort_group(group)
        return failure
    return group, store


def _fault_of(group: Any, ranks: Sequence[RankFacts], rendezvous: Rendezvous) -> str | None:
    default, failure = dist.group.WORLD, None
    c10d._update_default_pg(default or group)  # A collective may look for its global rank.
    try:
        check_now(group, torch.device(ranks[rendezvous.rank].device))
    except BackendError as error:
        failure = f"NCCL {error}"
    except RuntimeError as error:
        failure = f"NCCL raised {summarize(error)}"
    finally:
        c10d._update_default_pg(default)
    # Soon, since after an error here another rank may be stuck in NCCL.
    doing = f"in a check of NCCL{f', after {failure}' if failure else ''}"
    return next(filter(None, rendezvous.monitor.gather(failure, doing, probe_timeout(ranks))), None)


def _open_ours(
    request: Request, reason: str, ranks: Sequence[RankFacts], rendezvous: Rendezvous
) -> tuple[Any, Any]:
    call, is_default = request.call, not dist.is_initialized()
    only_gloo = set(libraries_by_device(call["backend"]).values()) == {"gloo"}
    failures = {"nccl": "the script asked for Gloo" if only_gloo else reason}
    opened = open_first_working(request.options, ranks, rendezvous, failures, start_cuda=False)
    plan, backend, own_store = opened.plan, opened.backend, opened.store
    assert own_store
    with opened.cleanup as cleanup, offering(plan, backend, own_store) as offered:
        stock = request.stock
        group, store = open_in_place(stock, call, plan) if stock else (offered, call["store"])
        if is_default:
            c10d._update_default_pg(group)  # Stock is about to, and a Group needs it now.
            cleanup.callback(closer_of_default_group(backend))
            lifetime = lifetime_of(Group(plan, backend, cleanup.pop_all()))
            if is_serving():
                lifetime.leave_with(after_the_script)
            if len(ranks) > 1:
                note = functools.partial(note_if_crowded, own_store, backend.rank, len(ranks))
                group.at_first_gpu_call = note
                keep_lines_whole()
                if isinstance(root := _beneath_prefixes(store), dist.TCPStore):
                    keep_listening(root)
        else:
            group.at_shutdown.enter_context(cleanup.pop_all())
            after_the_script.callback(group.at_shutdown.close)
    if dist.DistBackendError not in CollectiveError.__bases__:  # A script catches torch's own.
        CollectiveError.__bases__ += (dist.DistBackendError,)
    if rendezvous.rank == 0:
        function = "init_process_group" if is_default else "new_group"
        asked = "" if call["backend"] == "undefined" else f'"{call["backend"]}"'
        others = "".join(f". Not {name}: {why}" for name, why in failures.items() if name != "nccl")
        announce(f"anyreduce: {function}({asked}) is served by {plan.backend}: {reason}{others}")
    return group, store


def _address_of_rank_0(store: dist.Store, rank: int) -> str:
    """Between hosts. A TCPStore is reached by an address that works, and mostly is rank 0's."""
    root = _beneath_prefixes(store)
    if rank == 0:
        store.set("anyreduce/address", _own_address(root) or "-")
    address = store.get("anyreduce/address").decode()
    address = root.host if address == "-" else address
    return "localhost" if address == LOOPBACK else address  # So that rank 0 listens for the rest.


def _beneath_prefixes(store: Any) -> Any:
    return (
        _beneath_prefixes(store.underlying_store) if isinstance(store, dist.PrefixStore) else store
    )


def _own_address(store: dist.Store) -> str | None:
    """Return None if `store` is served from this host."""
    if not isinstance(store, dist.TCPStore):
        named = os.environ.get("MASTER_ADDR", "").strip()
        is_rank_0s = named not in ("", LOOPBACK, "localhost") and not dist.is_initialized()
        return named if is_rank_0s else socket.gethostname()
    with contextlib.suppress(OSError):
        for family, kind, *_, address in socket.getaddrinfo(store.host, 1, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as unsent:
                unsent.connect(address)
                return outward_address(unsent)
    return None


def _gather_facts(
    device_id: torch.device | None, rendezvous: Rendezvous
) -> tuple[list[RankFacts], bool]:
    """Return each rank's facts, and whether all have chosen the GPUs that those name."""
    machine, host = this_machine(), host_id()
    facts = RankFacts(socket.gethostname(), "cpu", host_id=host, built_with=built_with())
    index, chosen = _likely_gpu(device_id, host, rendezvous)
    if machine.gpu_count:
        index %= machine.gpu_count
        # Not by UUID, which only the ranks that have started CUDA would know.
        gpu = machine.id_in_masks(index)
        facts = dataclasses.replace(facts, device=f"cuda:{index}", physical_gpu=gpu)
    ranks = msgspec.convert(rendezvous.gather(dataclasses.asdict(facts)), list[RankFacts])
    return ranks, all(rendezvous.gather(chosen))


def _likely_gpu(
    device_id: torch.device | None, host: str, rendezvous: Rendezvous
) -> tuple[int, bool]:
    """Return this rank's GPU, and whether that is known. Most scripts choose it only later."""
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    reports = rendezvous.gather([host, current])
    neighbours = [rank for rank, (theirs, _) in enumerate(reports) if theirs == host]
    if device_id is not None and device_id.index is not None:
        return device_id.index, True
    # GPU 0 is also what is current before any choice, so only a choice that differs counts.
    chosen = {reports[rank][1] for rank in neighbours} - {None}
    if current is not None and len(chosen) == len(neighbours):
        return current, len(neighbours) > 1
    return neighbours.index(rendezvous.rank), False
