"""A short soak, and the moments at which a lost rank has been hardest to notice."""

import functools
import os
import pkgutil

import pytest

import anyreduce
from tests.soak import endurance, faults
from tests.support.processes import run, run_ranks


def endure():
    return [
        endurance.through_collectives(1000, "shm", "auto", "cpu", seed=0),
        endurance.through_cycles(5, "cpu", seed=0),
    ]


def test_every_value_is_right_and_nothing_grows():
    for growths in run_ranks(endure, faults.RANKS):
        assert [growth for growth in growths if growth.is_a_leak] == []


def strike_on_entering(fault, function, call, rank):
    """The victim brings the fault on itself, at that call of the function."""
    home, _, name = function.rpartition(".")
    owner = pkgutil.resolve_name(f"{anyreduce.__name__}.{home}")
    stock, calls = getattr(owner, name), []

    def entered(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            faults.strike(fault, os.getpid())
        return stock(*args, **kwargs)

    if rank == fault.victim:
        setattr(owner, name, entered)


# The backend, the victim, and the call that it does not get to make.
MOMENTS = [
    ("shm", 1, "_backends.shm.mesh.knock", 1),
    ("shm", 0, "_net.rendezvous.Rendezvous.gather", 11),  # It has just given out the store's port.
    ("gloo", 0, "_backends.gloo.Gloo.__init__", 1),
    ("gloo", 2, "_backends.gloo.Gloo.__init__", 1),
    ("shm", 0, "_backends.shm.transport.Shm.through_store", 1),
    ("shm", 2, "_backends.shm.transport.Shm.through_store", 1),
]


def inflict_each(frozen):
    phases = []
    for backend, victim, function, call in MOMENTS:
        fault = faults.Fault(backend, False, victim, frozen, moment=60)
        prepare = functools.partial(strike_on_entering, fault, function, call)
        phases.append({phase for phase, _ in faults.inflict(fault, prepare=prepare)})
    return phases


@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rank_that_is_lost_while_a_group_opens(frozen):
    assert run(inflict_each, frozen) == [{"start-up"}] * 4 + [{"new_group"}] * 2
