"""A short soak, and the moments at which a lost rank has been hardest to notice."""

import functools
import os
import pkgutil
from pathlib import Path

import pytest

from tests.soak import endurance, faults
from tests.support.processes import run, run_ranks


def run_long():
    return [
        endurance.through_collectives(1000, "shm", "auto", "cpu", seed=0),
        endurance.through_cycles(5, "cpu", seed=0),
    ]


def test_every_value_is_right_and_nothing_grows():
    for growths in run_ranks(run_long, faults.RANKS, env=endurance.ENVIRONMENT):
        assert [growth for growth in growths if growth.is_a_leak] == []


def inject_on_entering(fault, injector, function, rank):
    home, _, name = function.rpartition(".")
    stock = getattr(owner := pkgutil.resolve_name(f"anyreduce.{home}"), name)
    Path(f"pid-{rank}").write_text(str(os.getpid()))

    def entered(*args, **kwargs):
        if not Path("injected").exists():
            faults.kill_or_freeze(fault, int(Path(f"pid-{fault.victim}").read_text()))
        return stock(*args, **kwargs)

    if rank == injector:
        setattr(owner, name, entered)


# The backend, the victim, and which rank is about to call what.
MOMENTS = [
    ("shm", 0, 1, "_backends.shm.system.local_connection"),
    ("shm", 0, 1, "_rendezvous.store.join_store"),
    ("gloo", 0, 0, "_backends.gloo.flat.Gloo.__init__"),
    ("gloo", 2, 2, "_backends.gloo.flat.Gloo.__init__"),
    ("gloo", 2, 1, "_backends.gloo.flat.Gloo._reduce_host"),
    ("shm", 0, 0, "_backends.shm.backend.Shm.through_store"),
    ("shm", 2, 2, "_backends.shm.backend.Shm.through_store"),
]


def inject_each(frozen):
    phases = []
    for backend, victim, injector, function in MOMENTS:
        fault = faults.Fault(backend, False, victim, frozen, moment=60)
        prepare = functools.partial(inject_on_entering, fault, injector, function)
        phases.append({phase for phase, _ in faults.inject(fault, prepare=prepare)})
    return phases


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_rank_that_is_lost_while_a_group_opens(frozen):
    assert run(inject_each, frozen) == [{"start-up"}] * 5 + [{"new_group"}] * 2
