"""Tries the backend that a Plan names, and opens it if it works. Called on all ranks at once."""

import contextlib
import functools
import time
from typing import TYPE_CHECKING

import torch

from anyreduce._backends.base import Backend, Transport
from anyreduce._backends.gloo import Gloo
from anyreduce._backends.hierarchy import Hierarchy
from anyreduce._backends.nccl import Nccl
from anyreduce._backends.self_test import check_values
from anyreduce._backends.shm.backend import Shm
from anyreduce._backends.shm.buffer import SLOT_BYTES
from anyreduce._ddp.metrics import redirect_torchmetrics
from anyreduce._errors import BackendError, CollectiveError
from anyreduce._group import Group
from anyreduce._init.choose import on_one_host, ranks_by_host
from anyreduce._init.probe.distributed import Probe
from anyreduce._log import summarize
from anyreduce._plan import Plan, uses_torch_distributed
from anyreduce._rendezvous.deadline import let_threads_see_ctrl_c
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.store import shared_store

if TYPE_CHECKING:
    from torch.distributed import Store

    from anyreduce._c10d.process_group import Connect

# Enough to come round the ring and use a slot again.
_SELF_TEST_ELEMENTS = 3 * SLOT_BYTES // 4 + 1000


def try_to_open(
    plan: Plan, rendezvous: Rendezvous, *, named: bool, start_cuda: bool = True
) -> Group | str:
    """The open Group, or the reason against its backend. `named` is false under `auto`.

    Without `start_cuda`, which NCCL needs, no GPU is made current and the self-test uses the CPU.
    """
    device = torch.device(plan.ranks[rendezvous.rank].device if start_cuda else "cpu")
    if plan.backend == "shm" or plan.reduction == "hierarchical":
        let_threads_see_ctrl_c()
    with contextlib.ExitStack() as cleanup:
        if plan.backend == "shm":
            opened = _try_shm(plan, device, rendezvous, cleanup)
        else:
            opened = _try_library(plan, device, rendezvous, cleanup, named)
        return opened if isinstance(opened, str) else Group(plan, opened, cleanup.pop_all())


def make_current(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _try_shm(
    plan: Plan, device: torch.device, rendezvous: Rendezvous, cleanup: contextlib.ExitStack
) -> Backend | str:
    """Needs no child process: it is ours, and it can neither crash nor hang."""
    make_current(device)
    started = time.monotonic()
    try:
        shm = Shm.open(rendezvous, plan.reduction)
    except OSError as error:
        rendezvous.raise_if_a_rank_is_to_blame(error, started)
        raise _no_shared_memory(rendezvous.rank, error, 'backend="gloo"') from error
    cleanup.callback(shm.close)
    try:
        rendezvous.gather_results(lambda: check_values(shm, device, _SELF_TEST_ELEMENTS))
    except BackendError as error:
        return f"it failed its self-test ({error})"

    if uses_torch_distributed(plan):
        connect = functools.partial(
            Shm.through_store, secret=rendezvous.token, reduction=plan.reduction
        )
        _serve(plan, shm, connect, shared_store(rendezvous, local=True), rendezvous, cleanup)
    else:
        cleanup.enter_context(redirect_torchmetrics(shm))
    return shm


def _try_library(
    plan: Plan,
    device: torch.device,
    rendezvous: Rendezvous,
    cleanup: contextlib.ExitStack,
    named: bool,
) -> Backend | str:
    probe = Probe(plan.backend, plan.ranks, rendezvous)
    verdict = probe.verdict()
    # Untried, a backend could hang, so auto passes it over. One that was named gets its chance.
    if verdict.failure and (verdict.conclusive or not named):
        return verdict.failure

    make_current(device)  # Only now: a GPU in exclusive mode has room for one process.
    store = shared_store(rendezvous, local=on_one_host(plan.ranks))
    started = time.monotonic()
    try:
        collectives = _open_library(plan, device, store, rendezvous, cleanup)
        check_values(collectives, device, _SELF_TEST_ELEMENTS)
        rendezvous.gather()
    except (OSError, RuntimeError) as error:
        probe.forget()  # A timeout too may be the backend's fault.
        if not isinstance(error, BackendError):  # Wrong values are no lost rank's.
            rendezvous.raise_if_a_rank_is_to_blame(error, started)
        if isinstance(error, OSError):
            raise _no_shared_memory(rendezvous.rank, error, 'reduction="cpu"') from error
        raise BackendError(
            f"{plan.backend} failed as it started, which no probe had foreseen: {error}\n"
            'Run again to have it probed afresh, or use backend="shm".'
        ) from error
    return collectives


def _open_library(
    plan: Plan,
    device: torch.device,
    store: "Store",
    rendezvous: Rendezvous,
    cleanup: contextlib.ExitStack,
) -> Backend:
    place = store, rendezvous.rank, rendezvous.world_size
    if plan.backend == "nccl":
        nccl = Nccl(*place, device, rendezvous.timeout)
        cleanup.callback(nccl.close)
        return nccl
    connect = functools.partial(Gloo, address=rendezvous.agree_on_own_address())
    gloo: Transport
    if plan.reduction == "hierarchical":
        hosts = ranks_by_host(plan.ranks)
        gloo = rendezvous.watch(lambda: Hierarchy(connect, store, hosts, rendezvous))
    else:
        gloo = rendezvous.watch(lambda: connect(*place, rendezvous.timeout))
    _serve(plan, gloo, connect, store, rendezvous, cleanup)
    cleanup.callback(gloo.close)
    return gloo


def _no_shared_memory(rank: int, error: OSError, way_round: str) -> CollectiveError:
    return CollectiveError(
        f"Rank {rank} cannot set up shared memory: {summarize(error)}\n"
        f"If a sandbox forbids it, use {way_round}."
    )


def _serve(
    plan: Plan,
    transport: Transport,
    connect: "Connect",
    store: "Store",
    rendezvous: Rendezvous,
    cleanup: contextlib.ExitStack,
) -> None:
    from anyreduce._c10d.process_group import open_default_group

    cleanup.callback(
        open_default_group(plan.backend, transport, connect, store, rendezvous.timeout)
    )
