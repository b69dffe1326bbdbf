"""Chooses a Plan from the ranks' facts. It is pure, so ranks with equal facts cannot disagree."""

from collections.abc import Mapping, Sequence

from anyreduce._backends.registry import BACKENDS, MOST_SHM_RANKS
from anyreduce._errors import refusal
from anyreduce._facts import RankFacts
from anyreduce._options import Options
from anyreduce._plan import Plan


def choose(options: Options, ranks: Sequence[RankFacts], failures: Mapping[str, str]) -> Plan:
    """Return the best plan that neither the facts nor `failures`, the failed trials, rule out."""
    passed_over: dict[str, str] = {}
    for name in BACKENDS if options.backend == "auto" else (options.backend,):
        if name == "none":
            reason = f"it serves one rank, and there are {len(ranks)}"
        else:
            reason = BACKENDS[name].objection(ranks, options.reduction) or failures.get(name, "")
        if not reason:
            auto = BACKENDS[name].auto_reduction(ranks)
            reduction = auto if options.reduction == "auto" else options.reduction
            return Plan(name, reduction, tuple(ranks), passed_over)
        passed_over[name] = reason

    if options.backend != "auto":
        reason = f"{passed_over[options.backend]}."
        raise refusal(
            f'backend="{options.backend}" was asked for, but {reason}',
            'Use backend="auto", and leave ANYREDUCE_BACKEND unset, to get one that works here.',
            reason=reason,
        )
    reasons = "".join(f"\n  not {name}: {reason}" for name, reason in passed_over.items())
    fix = (
        f"Run on one host with at most {MOST_SHM_RANKS} ranks, or install a torch whose Gloo works."
    )
    if any(not (spec.objection(ranks) or name in failures) for name, spec in BACKENDS.items()):
        fix = 'Use reduction="auto", and leave ANYREDUCE_REDUCTION unset.'
    raise refusal(f"No backend works for these {len(ranks)} ranks.{reasons}", fix)
