"""The registry of backends: how each opens, how it is probed, and which facts rule it out.

It imports no backend and no torch, since doctor reads it where torch is broken.
"""

import dataclasses
from collections.abc import Callable, Sequence

from anyreduce._facts import RankFacts, on_one_host, ranks_by_host, ranks_sharing_a_gpu
from anyreduce._log import name_ranks

MOST_SHM_RANKS = 16
Ranks = Sequence[RankFacts]


@dataclasses.dataclass(frozen=True)
class BackendSpec:
    """A backend's entry in the registry.

    Attributes:
        implementation: What opens its Backend from a BackendContext, as "module:callable".
        library: The part of torch that it needs, if any.
        reductions: Those that it can do on one host. bench times each.
        multi_host_reductions: Those that it can do only on several.
        auto_reduction: Chooses the one for reduction="auto".
        requirements: Gives the reason why it cannot serve these ranks and this reduction, if any.
        probed: Whether it could crash or hang, and so is first tried in child processes.
        workarounds: Variables, as NAME=value, that doctor tries if the probe fails.
        advice: What doctor suggests if none of them helps.
    """

    name: str
    implementation: str
    library: str | None = None
    reductions: tuple[str, ...] = ("cpu",)
    multi_host_reductions: tuple[str, ...] = ()
    auto_reduction: Callable[[Ranks], str] = lambda ranks: "cpu"
    requirements: Callable[[Ranks, str], str | None] = lambda ranks, reduction: None
    probed: bool = True
    workarounds: tuple[str, ...] = ()
    advice: str = "Use another backend."

    def objection(self, ranks: Ranks, reduction: str = "auto") -> str | None:
        """Return what rules this backend out before any trial."""
        if reason := self.requirements(ranks, reduction):
            return reason
        if reduction not in ("auto", *self.reductions, *self.multi_host_reductions):
            return f'{self.library or "it"} cannot do reduction="{reduction}"'
        return self.missing_library(ranks)

    def missing_library(self, ranks: Ranks) -> str | None:
        for name in ("torch.distributed", self.library) if self.library else ():
            part = name.removeprefix("torch.").lower()
            if lacking := [rank for rank, own in enumerate(ranks) if part not in own.built_with]:
                where = "" if len(lacking) == len(ranks) else f" on {name_ranks(lacking)}"
                return f"torch was built without {name}{where}"
        return None


def _nccl_requirements(ranks: Ranks, reduction: str) -> str | None:
    for rank, facts in enumerate(ranks):
        if not facts.device.startswith("cuda"):
            return f"NCCL needs a CUDA GPU for each rank, and rank {rank} is on {facts.device}"
    sharing = ranks_sharing_a_gpu(ranks)
    return f"{name_ranks(sharing)} share a GPU, which NCCL refuses" if sharing else None


def _shm_requirements(ranks: Ranks, reduction: str) -> str | None:
    if not on_one_host(ranks):
        return "the ranks are on different hosts, or in different containers"
    return f"it serves at most {MOST_SHM_RANKS} ranks" if len(ranks) > MOST_SHM_RANKS else None


def _shm_reduction(ranks: Ranks) -> str:
    if not all(facts.device.startswith("cuda") for facts in ranks):
        return "cpu"
    # Processes take turns on a GPU, so sharing out its sums only adds switches between them.
    return "first_gpu" if len({facts.gpu_identity for facts in ranks}) == 1 else "sharded"


def _gloo_requirements(ranks: Ranks, reduction: str) -> str | None:
    cannot = f'Gloo cannot do reduction="{reduction}"'
    if reduction == "hierarchical" and on_one_host(ranks):
        return f"{cannot} on one host"
    if reduction == "hierarchical" and max(map(len, ranks_by_host(ranks))) > MOST_SHM_RANKS:
        return f"{cannot} with more than {MOST_SHM_RANKS} ranks on a host"
    return None


def _gloo_reduction(ranks: Ranks) -> str:
    shares_a_host = len(ranks_by_host(ranks)) < len(ranks)
    possible = not _gloo_requirements(ranks, "hierarchical")
    return "hierarchical" if shares_a_host and possible else "cpu"


NCCL = BackendSpec(
    "nccl",
    "anyreduce._backends.nccl:Nccl",
    library="NCCL",
    reductions=("native",),
    auto_reduction=lambda ranks: "native",
    requirements=_nccl_requirements,
    # For IOMMU or ACS, for a small /dev/shm, and for a false lack of memory.
    workarounds=("NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "NCCL_CUMEM_HOST_ENABLE=0"),
    advice="Use shm, or set NCCL_DEBUG=INFO to hear more from NCCL.",
)
SHM = BackendSpec(
    "shm",
    "anyreduce._backends.shm.backend:open_shm",
    reductions=("cpu", "first_gpu", "sharded", "hierarchical"),
    auto_reduction=_shm_reduction,
    requirements=_shm_requirements,
    probed=False,
    advice='A sandbox may forbid shared memory or local sockets. Use backend="gloo".',
)
GLOO = BackendSpec(
    "gloo",
    "anyreduce._backends.gloo:open_gloo",
    library="Gloo",
    multi_host_reductions=("hierarchical",),
    auto_reduction=_gloo_reduction,
    requirements=_gloo_requirements,
    advice="Use shm. On one host it does all that Gloo does.",
)
BACKENDS = {spec.name: spec for spec in (NCCL, SHM, GLOO)}  # `auto` tries them in this order.

# Never chosen. It is probed for scripts that call torch.distributed themselves.
STOCK_GLOO = BackendSpec("stock gloo", "anyreduce._backends.nccl:StockGloo", library="Gloo")
