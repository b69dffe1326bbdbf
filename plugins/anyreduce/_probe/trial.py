"""Runs the probe on all ranks at once, so that all reach the same verdict."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

from anyreduce._backends.store import host_store, store_address
from anyreduce._chooser import on_one_host
from anyreduce._facts import RankFacts
from anyreduce._messages import name_ranks
from anyreduce._net.rendezvous import Rendezvous
from anyreduce._options import seconds_from_environment
from anyreduce._probe import cache
from anyreduce._probe.cache import Verdict
from anyreduce._probe.child import FAILED, PASSED, READY, Child, Job

_TIMEOUT_VARIABLE = "ANYREDUCE_PROBE_TIMEOUT"
_DEFAULT_TIMEOUT = 20.0
_IMPORT_TIMEOUT = 300.0
_POLL_INTERVAL = 0.05


class Probe:
    def __init__(self, backend: str, ranks: Sequence[RankFacts], rendezvous: Rendezvous) -> None:
        self._backend, self._ranks, self._rendezvous = backend, ranks, rendezvous
        settings = rendezvous.gather_results(
            lambda: (
                seconds_from_environment(_TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT),
                cache.fingerprint(),
            )
        )
        self._timeout: float = max(timeout for timeout, _ in settings)
        self._key = cache.digest(backend, [dataclasses.asdict(facts) for facts in ranks], settings)

    def verdict(self) -> Verdict:
        """The remembered verdict if every rank has the same one, and otherwise a fresh one."""
        own = cache.recall(self._key)
        answers = self._rendezvous.gather(own and [own.failure, str(cache.folder())])
        if own and all(answer and answer[0] == own.failure for answer in answers):
            remembered = f" (remembered for an hour; delete {answers[0][1]} to try again now)"
            return Verdict(own.failure and own.failure + remembered)
        verdict = self._run()
        if verdict.conclusive:
            cache.remember(self._key, verdict)
        return verdict

    def forget(self) -> None:
        cache.forget(self._key)

    def _run(self) -> Verdict:
        rendezvous, local = self._rendezvous, on_one_host(self._ranks)
        store = host_store(self._timeout, local=local) if rendezvous.rank == 0 else None
        job = Job(
            backend=self._backend,
            device=self._ranks[rendezvous.rank].device,
            rank=rendezvous.rank,
            world_size=rendezvous.world_size,
            address=store_address(rendezvous, local=local),
            port=rendezvous.gather(store and store.port)[0],
            local=local,
            timeout=self._timeout,
        )
        with contextlib.closing(Child(job)) as child:
            # A slow disk, or a GPU that is busy or full, says nothing about the backend.
            if failure := self._await(child, READY, _IMPORT_TIMEOUT, "did not start"):
                return Verdict(f"it could not be tried: the probe {failure}", conclusive=False)
            child.begin()
            late = f"hung for {self._timeout:g} s ({_TIMEOUT_VARIABLE} sets the limit)"
            failure = self._await(child, PASSED, self._timeout, late)
            return Verdict(failure and f"the probe {failure}")

    def _await(self, child: Child, goal: str, timeout: float, late: str) -> str | None:
        """Poll in step with the other ranks, so that one child's failure ends every wait."""
        deadline = time.monotonic() + timeout
        while True:
            state, detail = child.status
            if state not in (goal, FAILED) and time.monotonic() > deadline:
                state, detail = FAILED, late
            reports = self._rendezvous.gather([state, detail])
            if first := next((report for report in reports if report[0] == FAILED), None):
                failed = [rank for rank, report in enumerate(reports) if report == first]
                return first[1] if first[1] == late else f"on {name_ranks(failed)} {first[1]}"
            if all(report[0] == goal for report in reports):
                return None
            time.sleep(_POLL_INTERVAL)
