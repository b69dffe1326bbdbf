"""Runs the probe on all ranks at once, so that all reach the same verdict."""

import contextlib
import dataclasses
from collections.abc import Sequence

from anyreduce._facts import RankFacts
from anyreduce._init.choose import auto_reduction_over_shm, on_one_host
from anyreduce._init.probe import cache
from anyreduce._init.probe.child import Child, Job
from anyreduce._init.probe.runner import ProbeResult, judge, probe_timeout
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK


class Probe:
    def __init__(self, backend: str, ranks: Sequence[RankFacts], rendezvous: Rendezvous) -> None:
        self._backend, self._ranks, self._rendezvous = backend, ranks, rendezvous
        settings = rendezvous.gather_results(lambda: (probe_timeout(), cache.fingerprint()))
        self._timeout: float = max(timeout for timeout, _ in settings)
        # Hosts can share several networks, of which a firewall closes one.
        addresses = rendezvous.gather(rendezvous.agree_on_own_address())
        facts = [dataclasses.asdict(rank) for rank in ranks]
        self._key = cache.digest(backend, facts, settings, addresses)

    def verdict(self) -> ProbeResult:
        """The remembered verdict if every rank has the same one, and otherwise a fresh one."""
        own = cache.recall(self._key)
        answers = self._rendezvous.gather(own and [own.failure, str(cache.folder())])
        if own and all(answer and answer[0] == own.failure for answer in answers):
            remembered = f" (remembered for an hour; delete {answers[0][1]} to try again now)"
            return ProbeResult(own.failure and own.failure + remembered)
        verdict = self._run()
        if verdict.conclusive:
            cache.remember(self._key, verdict)
        return verdict

    def forget(self) -> None:
        cache.forget(self._key)

    def _run(self) -> ProbeResult:
        rendezvous, local = self._rendezvous, on_one_host(self._ranks)
        job = Job(
            backend=self._backend,
            device=self._ranks[rendezvous.rank].device,
            rank=rendezvous.rank,
            world_size=rendezvous.world_size,
            address=LOOPBACK if local else rendezvous.address,
            local=local,
            timeout=self._timeout,
            reduction=auto_reduction_over_shm(self._ranks),
        )
        with contextlib.closing(Child(job)) as child:
            return judge([child], self._timeout, lambda own: rendezvous.gather(own[0]))
