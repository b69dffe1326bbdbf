"""Keeps some Rays from counting a learner's or runner's lifetime sums again once they are set."""

from typing import Any

import tree
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, LEARNER_RESULTS

from anyreduce_rllib._compat import MERGES_SUMS_BY_ID


def mark_as_counted(algorithm: Any) -> None:
    if not MERGES_SUMS_BY_ID:
        return
    learners, runners = algorithm.learner_group, algorithm.env_runner_group
    parts = {
        LEARNER_RESULTS: [each.get() for each in learners.foreach_learner(_sums)],
        ENV_RUNNER_RESULTS: runners.foreach_env_runner(_sums) if runners else [],
    }
    totals = dict(tree.flatten_with_path(algorithm.metrics.stats))
    for key, of_each in parts.items():
        for path, identity, value in (each for sums in of_each for each in sums):
            if (key, *path) in totals:
                totals[(key, *path)]._prev_merge_values[identity] = value


def _sums(owner: Any) -> list[tuple[Any, str, Any]]:
    return [
        (path, stats.id_, stats.peek())
        for path, stats in tree.flatten_with_path(owner.metrics.stats)
        if stats._reduce_method == "sum" and not stats._clear_on_reduce
    ]
