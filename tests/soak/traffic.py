"""A seeded mix of every collective. Each result is checked exactly."""

import random
import time

import torch
import torch.distributed as dist

DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32)
LARGEST = 1_800_000  # As float64, more than once through the buffer of shm.
REFERENCES = {"sum": torch.sum, "min": torch.amin, "max": torch.amax, "product": torch.prod}


def mix(group, calls, seed):
    """Each rank is late at moments of its own: some within shm's spin, and some beyond it."""
    shared, own = random.Random(seed), random.Random(f"{seed} {group.rank}")
    # Small enough to multiply exactly in any dtype. A stale slot has other values.
    pattern = torch.randint(1, 8, (2 * LARGEST,), generator=torch.Generator().manual_seed(seed))
    for number in range(calls):
        call, dtype = shared.choice(CALLS), shared.choice(DTYPES)
        size = shared.randrange(LARGEST if shared.random() < 0.005 else 2 ** shared.randrange(13))
        starts = [shared.randrange(LARGEST) for _ in range(group.world_size)]
        table = torch.stack([pattern[start : start + size] for start in starts])
        table = table.to(group.device, dtype)
        if own.random() < 0.02:
            time.sleep(own.uniform(0, 0.003))
        found, expected = call(group, table, table[group.rank].clone(), shared)
        assert torch.equal(found, expected), f"call {number}: {call.__name__} of {size} x {dtype}"


def all_reduce(group, table, own, chance):
    op = chance.choice(list(REFERENCES))
    return group.all_reduce(own, op), REFERENCES[op](table, 0).to(own.dtype)


def mean(group, table, own, chance):
    return group.all_reduce(own * len(table), "mean"), table.sum(0).to(own.dtype)


def broadcast(group, table, own, chance):
    source = chance.randrange(len(table))
    return group.broadcast(own, source), table[source]


def all_gather(group, table, own, chance):
    return group.all_gather(own), table


def barrier(group, table, own, chance):
    group.barrier()
    return own, table[group.rank]


def reduce(group, table, own, chance):
    dist.reduce(own, root := chance.randrange(len(table)))
    return own, table.sum(0).to(own.dtype) if group.rank == root else table[group.rank]


def reduce_scatter(group, table, own, chance):
    dist.reduce_scatter(own, [own + rank for rank in range(len(table))])
    return own, (table + group.rank).sum(0).to(own.dtype)


def all_to_all(group, table, own, chance):
    received = torch.empty_like(table)
    dist.all_to_all(list(received), [own + rank for rank in range(len(table))])
    return received, table + group.rank


def pass_along(group, table, own, chance):
    sending = dist.isend(own, (group.rank + 1) % len(table))
    dist.recv(received := torch.empty_like(own), source := (group.rank - 1) % len(table))
    sending.wait()
    return received, table[source]


def in_flight(group, table, own, chance):
    """Starts a few calls, and makes any other while they run. Each rank waits in its own way."""
    started = [chance.choice(STARTS)(table, own.clone()) for _ in range(chance.randint(1, 4))]
    outcome = chance.choice(CALLS)(group, table, own, chance)
    private = random.Random(f"{chance.random()} {group.rank}")
    for work, found, expected in private.sample(started, len(started)):
        private.choice(WAITS)(work)
        assert torch.equal(found, expected), "a call in flight"
    return outcome


def start_all_reduce(table, own):
    return dist.all_reduce(own, async_op=True), own, table.sum(0).to(own.dtype)


def start_broadcast(table, own):
    return dist.broadcast(own, 1, async_op=True), own, table[1]


def start_all_gather(table, own):
    gathered = torch.empty_like(table)
    return dist.all_gather(list(gathered), own, async_op=True), gathered, table


def poll(work):
    while not work.is_completed():
        time.sleep(0)
    work.wait()


STARTS = [start_all_reduce, start_broadcast, start_all_gather]
WAITS = [lambda work: work.wait(), lambda work: work.get_future().wait(), poll]
CALLS = [all_reduce, all_reduce, mean, broadcast, all_gather, barrier]
CALLS += [reduce, reduce_scatter, all_to_all, pass_along, in_flight]
