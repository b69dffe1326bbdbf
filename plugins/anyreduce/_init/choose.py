"""Facts and trial results in, a Plan out. Pure, so ranks with the same input cannot disagree."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from anyreduce._errors import BackendError
from anyreduce._facts import RankFacts, ranks_sharing_a_gpu
from anyreduce._log import name_ranks
from anyreduce._options import Options
from anyreduce._plan import Plan

PREFERENCE = ("nccl", "shm", "gloo")
MOST_SHM_RANKS = 16


def choose(options: Options, ranks: Sequence[RankFacts], failures: Mapping[str, str]) -> Plan:
    """The best plan that neither the facts nor `failures`, the trials failed so far, rule out."""
    if len(ranks) == 1:
        return Plan("none", "none", tuple(ranks))
    return choose_backend(options, ranks, failures)


def choose_backend(
    options: Options, ranks: Sequence[RankFacts], failures: Mapping[str, str]
) -> Plan:
    """As `choose`, but one rank gets a backend too."""
    passed_over: dict[str, str] = {}
    for backend in PREFERENCE if options.backend == "auto" else (options.backend,):
        reason = objection(backend, options, ranks) or failures.get(backend)
        if reason is None:
            return Plan(backend, _reduction(backend, options, ranks), tuple(ranks), passed_over)
        passed_over[backend] = reason

    if options.backend != "auto":
        raise BackendError(
            f'backend="{options.backend}" was asked for, but {passed_over[options.backend]}.\n'
            'Use backend="auto", and leave ANYREDUCE_BACKEND unset, to get one that works here.'
        )
    reasons = "".join(f"  not {backend}: {reason}\n" for backend, reason in passed_over.items())
    fix = (
        f"Run on one host with at most {MOST_SHM_RANKS} ranks, or install a torch whose Gloo works."
    )
    if _reduction_beyond_gloo(options, ranks):
        fix = 'Use reduction="auto".'
    raise BackendError(f"No backend works for these {len(ranks)} ranks.\n{reasons}{fix}")


def objection(backend: str, options: Options, ranks: Sequence[RankFacts]) -> str | None:
    """What rules `backend` out before any trial."""
    return _OBJECTIONS[backend](options, ranks)


def on_one_host(ranks: Sequence[RankFacts]) -> bool:
    return len({facts.host_id for facts in ranks}) == 1


def ranks_by_host(ranks: Sequence[RankFacts]) -> list[list[int]]:
    hosts = defaultdict(list)
    for rank, facts in enumerate(ranks):
        hosts[facts.host_id].append(rank)
    return list(hosts.values())


def auto_reduction_over_shm(ranks: Sequence[RankFacts]) -> str:
    if not all(facts.device.startswith("cuda") for facts in ranks):
        return "cpu"
    # Processes take turns on a GPU, so sharing out its sums only adds switches between them.
    return "first_gpu" if len({facts.gpu_identity for facts in ranks}) == 1 else "sharded"


def _reduction(backend: str, options: Options, ranks: Sequence[RankFacts]) -> str:
    if backend == "nccl":
        return "native"
    if options.reduction != "auto":
        return options.reduction
    if backend == "shm":
        return auto_reduction_over_shm(ranks)
    most = max(map(len, ranks_by_host(ranks)))
    return "hierarchical" if 1 < most <= MOST_SHM_RANKS and not on_one_host(ranks) else "cpu"


def _against_none(options: Options, ranks: Sequence[RankFacts]) -> str:
    return f"it serves one rank, and there are {len(ranks)}"


def _against_nccl(options: Options, ranks: Sequence[RankFacts]) -> str | None:
    for rank, facts in enumerate(ranks):
        if not facts.device.startswith("cuda"):
            return f"NCCL needs a CUDA GPU for each rank, and rank {rank} is on {facts.device}"
    if sharing := ranks_sharing_a_gpu(ranks):
        return f"{name_ranks(sharing)} share a GPU, which NCCL refuses"
    if options.reduction != "auto":
        return f'NCCL cannot do reduction="{options.reduction}"'
    return _not_built("NCCL", ranks)


def _against_shm(options: Options, ranks: Sequence[RankFacts]) -> str | None:
    if not on_one_host(ranks):
        return "the ranks are on different hosts, or in different containers"
    if len(ranks) > MOST_SHM_RANKS:
        return f"it serves at most {MOST_SHM_RANKS} ranks"
    return None


def _against_gloo(options: Options, ranks: Sequence[RankFacts]) -> str | None:
    return _reduction_beyond_gloo(options, ranks) or _not_built("Gloo", ranks)


def _reduction_beyond_gloo(options: Options, ranks: Sequence[RankFacts]) -> str | None:
    if options.reduction in ("auto", "cpu"):
        return None
    cannot = f'Gloo cannot do reduction="{options.reduction}"'
    if options.reduction != "hierarchical":
        return cannot
    if on_one_host(ranks):
        return f"{cannot} on one host"
    if max(map(len, ranks_by_host(ranks))) > MOST_SHM_RANKS:
        return f"{cannot} with more than {MOST_SHM_RANKS} ranks on a host"
    return None


def _not_built(library: str, ranks: Sequence[RankFacts]) -> str | None:
    for part, name in (("distributed", "torch.distributed"), (library.lower(), library)):
        if lacking := [rank for rank, facts in enumerate(ranks) if part not in facts.built_with]:
            where = "" if len(lacking) == len(ranks) else f" on {name_ranks(lacking)}"
            return f"torch was built without {name}{where}"
    return None


_OBJECTIONS: dict[str, Callable[[Options, Sequence[RankFacts]], str | None]] = {
    "none": _against_none,
    "nccl": _against_nccl,
    "shm": _against_shm,
    "gloo": _against_gloo,
}
