"""The first exchange between served ranks, through the store that stock has opened.

That store may hold keys from an earlier group or a run that died, and ranks may be new or not
served. So every key has a fresh name, and no rank relies on what it remembers.
"""

import json
import os
import time
from collections.abc import Collection
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from anyreduce._errors import CollectiveError
from anyreduce._log import add_advice, name_ranks, print_to_stderr
from anyreduce._process.job import has_exited
from anyreduce._process.timeouts import Stopwatch
from anyreduce._rendezvous.config import new_token
from anyreduce._rendezvous.deadline import Deadline
from anyreduce._rendezvous.environment import is_launched_as
from anyreduce._rendezvous.rendezvous import require_not_exited

SERVE_ALL = "Use `anyreduce run` or `enable` for every rank, or for none."
_CALL, _NO_CALL = "anyreduce/call", "none"
# Keys of stock's may be an earlier run's, so a served rank has this long to come.
_GRACE = 3.0
_NOTE_AFTER = 10.0


class NotServedError(Exception):
    """These ranks have gone on to open stock's group."""

    def __init__(self, ranks: Collection[int]) -> None:
        super().__init__(f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} not served")


def can_poll(store: dist.Store) -> bool:
    """A program's own class of store may have only the methods that Gloo needs."""
    try:
        store.check([_CALL])
    except RuntimeError as error:
        return isinstance(error, dist.DistError)  # The roll call explains that.
    return True


class RollCall:
    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size
        self._name = new_token()
        self._deadline, self._stopwatch = Deadline(timeout, "to join"), Stopwatch()
        self._launched = is_launched_as(rank, world_size)
        # One launcher's ranks are served alike, and may well be slow.
        self._noted = self._launched and os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)

    def gather(self, value: object) -> tuple[list[Any], dist.Store]:
        """Return every rank's JSON value, and an empty part of the store."""
        try:
            call = self._call(value) if self._rank == 0 else self._answer(value)
            values = json.loads(self._store.get(f"anyreduce/{call}/values"))
        except dist.DistError as error:
            add_advice(error, f"A rank is late, gone, or not served. {SERVE_ALL}")
            raise
        return values, dist.PrefixStore(call, self._store)

    def _call(self, value: object) -> str:
        store, call = self._store, self._name
        keys = {rank: f"anyreduce/{call}/{rank}" for rank in range(1, self._world_size)}
        store.set(_CALL, call)
        missing = list(keys)
        try:
            while missing := [rank for rank in missing if not store.check([keys[rank]])]:
                self._wait(missing)
        finally:
            store.set(_CALL, _NO_CALL)
        answers = [json.loads(store.get(key)) for key in keys.values()]
        store.set(f"anyreduce/{call}/values", json.dumps([value, *(own for _, own in answers)]))
        for name, _ in answers:
            store.set(f"anyreduce/{name}", call)
        return call

    def _answer(self, value: object) -> str:
        store, answered = self._store, _NO_CALL
        while True:
            # Before the check, or this answer could go to rank 0's next call.
            call = store.get(_CALL).decode() if store.check([_CALL]) else _NO_CALL
            if store.check([f"anyreduce/{self._name}"]):
                return store.get(f"anyreduce/{self._name}").decode()
            if call not in (answered, _NO_CALL):
                store.set(f"anyreduce/{call}/{self._rank}", json.dumps([self._name, value]))
                answered = call
            self._wait([0] if call == _NO_CALL else [])

    def _wait(self, missing: list[int]) -> None:
        store, waited = self._store, self._stopwatch.read()
        require_not_exited(range(self._world_size), has_exited if self._launched else None)
        if waited > _GRACE and (
            unserved := [r for r in missing if any(store.check([k]) for k in _stock_keys(r))]
        ):
            raise NotServedError(unserved)
        if waited > _NOTE_AFTER and missing and not self._noted:
            self._noted = True
            print_to_stderr(
                f"anyreduce: waiting for {name_ranks(missing)}. If a rank is not just slow, it may "
                f"not be served. {SERVE_ALL}"
            )
        try:
            self._deadline.check(missing)
        except CollectiveError:
            store.wait([f"anyreduce/{new_token()}"], timedelta(milliseconds=1))  # Stock's error.
        time.sleep(min(waited / 10 + 0.001, 0.05))


def _stock_keys(rank: int) -> list[str]:
    """What a rank sets if it opens stock's group: Gloo's address, and NCCL's id on rank 0."""
    keys = [f"cpu//0/{rank}", f"cuda//0/{rank}", *["cuda//0"] * (rank == 0)]
    return [f"/{key}" for key in keys]
