"""Tries the library that a script asked for, and opens a backend of ours if that fails."""

import dataclasses
import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch

from anyreduce._devices.discovery import built_with, host_id, this_machine
from anyreduce._facts import RankFacts
from anyreduce._group import membership_of
from anyreduce._init.choose import choose_backend, objection
from anyreduce._init.opening import try_to_open
from anyreduce._init.probe.child import STOCK_GLOO
from anyreduce._init.probe.distributed import Probe
from anyreduce._launch.job import after_the_script
from anyreduce._log import announce
from anyreduce._options import Options, require_same_options
from anyreduce._plan import Plan
from anyreduce._rendezvous.rendezvous import Rendezvous


class Substitute(NamedTuple):
    backend: str
    reason: str


def open_substitute(
    library: str, options: Options, device_id: torch.device | int | None, rendezvous: Rendezvous
) -> Substitute | None:
    """None where `library` works. Otherwise the default group is now ours. All ranks agree."""
    require_same_options(rendezvous.gather(str(options)))
    ranks = _gather_facts(device_id, rendezvous)
    if options.backend in ("auto", library):
        reason = objection(library, options, ranks) or _trial(library, ranks, rendezvous)
        if reason is None:
            return None
    else:
        reason = f"ANYREDUCE_BACKEND={options.backend} asks for it"

    failures = {"nccl": reason if library == "nccl" else "the script asked for Gloo"}
    while True:
        plan = choose_backend(options, ranks, failures)
        opened = _against_shm_on_gpus(plan, rendezvous) or try_to_open(
            plan, rendezvous, named=options.backend != "auto", start_cuda=False
        )
        if not isinstance(opened, str):
            membership_of(opened).leave_with(after_the_script)
            if "shm" in failures:
                reason += f". Not shm: {failures['shm']}"
            return Substitute(plan.backend, reason)
        failures[plan.backend] = opened


def _trial(library: str, ranks: Sequence[RankFacts], rendezvous: Rendezvous) -> str | None:
    verdict = Probe(STOCK_GLOO if library == "gloo" else library, ranks, rendezvous).verdict()
    if verdict.conclusive:
        return verdict.failure
    # The GPUs are busy, full or out of order, and the script may not mean to use those.
    if library == "gloo" and any(facts.device != "cpu" for facts in ranks):
        on_cpus = [dataclasses.replace(facts, device="cpu", physical_gpu=None) for facts in ranks]
        return _trial(library, on_cpus, rendezvous)
    if rendezvous.rank == 0:
        announce(
            f"anyreduce: {library} is used as the script asks, though {verdict.failure}. "
            "If it fails or hangs, set ANYREDUCE_BACKEND=shm."
        )
    return None


def _against_shm_on_gpus(plan: Plan, rendezvous: Rendezvous) -> str | None:
    """The self-test may not start CUDA here, so children check the path to and from the GPUs."""
    if plan.backend != "shm" or all(facts.device == "cpu" for facts in plan.ranks):
        return None
    verdict = Probe("shm", plan.ranks, rendezvous).verdict()
    return verdict.failure if verdict.conclusive else None


def _gather_facts(device_id: torch.device | int | None, rendezvous: Rendezvous) -> list[RankFacts]:
    machine, host = this_machine(), host_id()
    facts = RankFacts(socket.gethostname(), "cpu", host_id=host, built_with=built_with())
    index = _likely_gpu(device_id, host, rendezvous)
    if machine.gpu_count:
        index %= machine.gpu_count
        gpu = machine.physical_gpu(index)
        facts = dataclasses.replace(facts, device=f"cuda:{index}", physical_gpu=gpu)
    return msgspec.convert(rendezvous.gather(dataclasses.asdict(facts)), list[RankFacts])


def _likely_gpu(device_id: torch.device | int | None, host: str, rendezvous: Rendezvous) -> int:
    """Most scripts choose their GPU only later, and by their rank on the host."""
    named = device_id.index if isinstance(device_id, torch.device) else device_id
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    reports = rendezvous.gather([host, current])
    neighbours = [rank for rank, (theirs, _) in enumerate(reports) if theirs == host]
    if named is not None:
        return named
    # GPU 0 is also what is current before any choice, so only a choice that differs counts.
    chosen = {reports[rank][1] for rank in neighbours} - {None}
    if current is not None and len(chosen) == len(neighbours):
        return current
    return neighbours.index(rendezvous.rank)
