"""Shares a batch out among the learners, without changing it.

Stock deals episodes out in turn and cuts some in two. That reorders DQN's TD errors, changes value
targets at the cut, and loses steps of a multi-agent episode. The driver shares out what it can, and
otherwise each learner keeps its own rows of the whole batch.
"""

import collections
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from anyreduce._adapter import Stock
from anyreduce_rllib._settings import CALLER_OPTED_IN

# The most that whole episodes may give one learner, against an even share. All wait for that one.
_LARGEST_SHARE = 1.25


class WholeBatch(list[Any]):
    """All of a batch's episodes, of whose rows a learner is to keep its share."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_agents_in_order, (list(self),)


def shard_episodes(stock: Stock, episodes: Any, num_shards: int, **options: Any) -> Any:
    if CALLER_OPTED_IN.get():
        return share_out(episodes, num_shards)
    return stock(episodes, num_shards, **options)


def shard_batch(stock: Stock, batch: Any, num_shards: int) -> Any:
    """Stock slices a recurrent model's sequences as if they were single steps."""
    if not CALLER_OPTED_IN.get():
        return stock(batch, num_shards)
    shares = [copy.copy(batch) for _ in range(num_shards)]
    for rank, share in enumerate(shares):
        keep_own_rows(share, rank, num_shards)
    return shares


def module_of(episode: object) -> str | None:
    return episode.module_id if isinstance(episode, SingleAgentEpisode) else None


def share_out(episodes: Sequence[Any], learners: int) -> list[list[Any]]:
    """Return each learner's run of whole episodes, or a WholeBatch where those would be uneven."""
    by_module = collections.defaultdict(list)
    for episode in episodes:  # A replay buffer's come one module after another.
        by_module[module_of(episode)].append(episode)
    shares: list[list[Any]] = [[] for _ in range(learners)]
    for run in by_module.values():
        total, start = max(sum(map(len, run)), 1), 0
        for episode in run:
            middle = start + len(episode) / 2
            shares[min(int(middle * learners / total), learners - 1)].append(episode)
            start += len(episode)
    steps = [sum(map(len, share)) for share in shares]
    if min(steps) and max(steps) <= _LARGEST_SHARE * sum(steps) / learners:
        return shares
    return [WholeBatch(episodes)] * learners


def keep_own_rows(batch: MultiAgentBatch, rank: int, learners: int) -> None:
    """Cut a batch of rows or sequences down to one learner's share, in place."""

    def own(count: int) -> slice:
        return slice(math.ceil(count * rank / learners), math.ceil(count * (rank + 1) / learners))

    kept: dict[str, Any] = {}
    for module_id, rows in batch.policy_batches.items():
        sequences = rows.get(SampleBatch.SEQ_LENS)
        if sequences is not None:
            (rows := rows.copy(shallow=True)).enable_slicing_by_batch_id()
        part = own(len(rows if sequences is None else sequences))
        if part.stop > part.start:
            kept[module_id] = rows[part]
    steps = own(batch.count)
    batch.policy_batches, batch.count = kept, steps.stop - steps.start


def _with_agents_in_order(episodes: list[Any]) -> WholeBatch:
    """Have all learners make the same rows. Connectors go by a set, whose order is chance."""
    for episode in episodes:
        if isinstance(episode, MultiAgentEpisode):
            own: Any = type(episode)
            episode.__class__ = _ordered(own)
    return WholeBatch(episodes)


@functools.cache
def _ordered(episode_class: Any) -> Any:
    agent_ids = property(lambda episode: _SortedSet(episode.agent_episodes))
    return type(episode_class.__name__, (episode_class,), {"__slots__": (), "agent_ids": agent_ids})


class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=repr))
