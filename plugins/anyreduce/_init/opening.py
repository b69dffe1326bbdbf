"""Tries the backends in turn, and opens the first that works. All ranks run this at once."""

import contextlib
import dataclasses
import pkgutil
import time
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from anyreduce._backends.interface import Backend, BackendContext, SingleRank
from anyreduce._backends.registry import BACKENDS, NCCL
from anyreduce._backends.self_test import check_values
from anyreduce._ddp.metrics import redirect_torchmetrics
from anyreduce._devices.placement import make_current
from anyreduce._errors import BackendError, CollectiveError
from anyreduce._facts import RankFacts, on_one_host, ranks_by_host
from anyreduce._group import Group
from anyreduce._init.choose import choose
from anyreduce._init.probe.cache import Probe
from anyreduce._options import Options
from anyreduce._plan import Plan, uses_torch_distributed
from anyreduce._queue.timing import timesheet_for
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.store import shared_store


@dataclasses.dataclass
class OpenBackend:
    """A backend that has passed its trials. Without torch.distributed, it has no `store`."""

    plan: Plan
    backend: Backend
    store: "dist.TCPStore | None"
    cleanup: contextlib.ExitStack


def open_group(options: Options, ranks: Sequence[RankFacts], rendezvous: Rendezvous) -> Group:
    """Open the best backend, also as torch.distributed's default group."""
    opened = open_first_working(options, ranks, rendezvous, failures={})
    plan, backend = opened.plan, opened.backend
    with opened.cleanup as cleanup:
        if opened.store is None:
            cleanup.enter_context(redirect_torchmetrics(backend))
        elif not backend.is_default_group:
            from anyreduce._c10d.default_group import open_default_group

            cleanup.callback(open_default_group(plan, backend, opened.store))
        return Group(plan, backend, cleanup.pop_all())


def open_first_working(
    options: Options,
    ranks: Sequence[RankFacts],
    rendezvous: Rendezvous,
    failures: dict[str, str],
    *,
    start_cuda: bool = True,
) -> OpenBackend:
    """Open the best backend that passes its trials. Each that fails is added to `failures`.

    Without `start_cuda`, which NCCL needs, no GPU is made current and the self-test uses the CPU.
    """
    while True:
        plan = choose(options, ranks, failures)
        opened = _try_to_open(plan, rendezvous, options.backend != "auto", start_cuda)
        if isinstance(opened, OpenBackend):
            return opened
        failures[plan.backend] = opened


def _try_to_open(
    plan: Plan, rendezvous: Rendezvous, named: bool, start_cuda: bool
) -> OpenBackend | str:
    """Return the open backend, or the reason against it."""
    spec = BACKENDS[plan.backend]
    is_alone = len(plan.ranks) == 1 and spec is not NCCL  # Then no data leaves its device.
    # Where the self-test may not touch the GPUs, only a probe can check the path to them.
    untested = not start_cuda and any(facts.device != "cpu" for facts in plan.ranks)
    if (spec.probed or untested) and not is_alone:
        probe = Probe(spec, plan.ranks, rendezvous)
        failure, conclusive = probe.result()
        # Untried, a backend could hang, so auto passes it over. One that was named gets its chance.
        if failure and (conclusive or (spec.probed and not named)):
            return failure

    device = torch.device(plan.ranks[rendezvous.rank].device if start_cuda else "cpu")
    make_current(device)  # Only now: a GPU in exclusive mode has room for one process.
    local = on_one_host(plan.ranks)
    store = shared_store(rendezvous, local=local) if uses_torch_distributed(plan) else None
    context = BackendContext(rendezvous, device, plan.reduction, store, ranks_by_host(plan.ranks))

    with contextlib.ExitStack() as cleanup:
        backend, started = None, time.monotonic()
        try:
            open_backend = pkgutil.resolve_name(spec.implementation)
            backend = SingleRank(rendezvous.timeout) if is_alone else open_backend(context)
            cleanup.callback(backend.close)
            # Enough float32s for shm to go through all of its stages, and use a slot again.
            self_test = partial(check_values, backend, device, 3 * backend.chunk_bytes // 4 + 1000)
            with backend.guarded():
                rendezvous.gather_results(self_test)
        except (OSError, RuntimeError) as error:
            if not spec.probed:
                if isinstance(error, BackendError):
                    return f"it failed its self-test ({error})"
                raise
            probe.forget()  # A timeout too may be the backend's fault.
            if backend is None and isinstance(error, CollectiveError):  # It has the cause.
                raise
            if not isinstance(error, BackendError):  # Wrong values are no lost rank's.
                cleanup.close()  # Only rank 0 can tell of a loss, and it may be waiting for us.
                rendezvous.monitor.raise_if_caused_by_peer(error, started, rendezvous.timeout)
            raise BackendError(
                f"{plan.backend} failed as it started, which no probe had foreseen: {error}\n"
                'Run again to have it probed afresh, or use backend="shm".'
            ) from error

        if not backend.is_default_group:  # Or DDP's calls would go past it.
            backend.timesheet = timesheet_for(backend.rank)
        if rendezvous.keep_open:
            backend.monitor = cleanup.enter_context(contextlib.closing(rendezvous.monitor))
        return OpenBackend(plan, backend, store, cleanup.pop_all())
