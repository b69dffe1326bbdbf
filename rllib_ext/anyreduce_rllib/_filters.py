"""Merges the connector states of remote env runners, which stock gets wrong in three ways.

It hands a state to the wrong connector if one without state comes first. Older Rays count a
MeanStdFilter's earlier observations again at each merge, and newer ones pull its mean to zero.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.utils.filter import RunningStat

from anyreduce._adapter import require_attributes

_SQUARES = "std_array" if "std_array" in vars(RunningStat()) else "sum_sq_diff_array"
require_attributes(RunningStat(), "num_pushes", "mean_array", _SQUARES)

State = dict[Any, Any]


def merge_states(pipeline: Any, states: Sequence[Mapping[str, State]]) -> dict[str, State]:
    """Do what a pipeline's method of this name is meant to."""
    merged = {}
    for connector in pipeline.connectors:
        name = type(connector).__name__
        if not (own := [state[name] for state in states if name in state]):
            continue
        if type(connector).merge_states is MeanStdFilter.merge_states:
            merged[name] = {
                agent: _merge_filters([each[agent] for each in own]) for agent in own[0]
            }
            connector.set_state(merged[name])
        elif state := connector.merge_states(own):
            merged[name] = state
    return merged


def _merge_filters(filters: Sequence[State]) -> State:
    leaves = zip(*(each["running_stats"] for each in filters), strict=True)
    stats = [_average(list(map(RunningStat.from_state, leaf))).to_state() for leaf in leaves]
    return filters[0] | {"running_stats": stats}


def _average(parts: Sequence[Any]) -> Any:
    """Return the statistics of all parts, with the count of an average one.

    Each part holds the last merge and its own new observations. So with that count, the earlier
    observations weigh as much as the new ones at the next merge, and none need telling apart.
    """
    merged: Any = RunningStat(parts[0].shape)
    if total := sum(each.num_pushes for each in parts):
        mean = sum(each.num_pushes * each.mean_array for each in parts) / total
        within = sum(vars(each)[_SQUARES] for each in parts)
        between = sum(each.num_pushes * (each.mean_array - mean) ** 2 for each in parts)
        merged.num_pushes, merged.mean_array = total / len(parts), np.asarray(mean)
        setattr(merged, _SQUARES, np.asarray((within + between) / len(parts)))
    return merged
