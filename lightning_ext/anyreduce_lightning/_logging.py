"""Makes ranks combine each logged value with the same key's.

Stock pairs the values by the order in which each rank first logged them. Here, those of an epoch go
in the order of their keys, and the ranks compare each key first.
"""

import inspect
from typing import Any

import torch.distributed as dist

from anyreduce import CollectiveError
from anyreduce._adapter import Stock, backend_of, current_group
from anyreduce_lightning._strategies.base import BaseStrategy


def update_metrics(stock: Stock, results: Any, key: str, *args: Any) -> None:
    if (logged := results[key]).meta.on_step and logged.is_tensor and _is_ours(logged):
        _compare_keys(logged)
    stock(results, key, *args)


def compute_metrics(stock: Stock, results: Any, on_step: bool) -> Any:
    valid = () if on_step else (logged for _, logged in results.valid_items())
    due = [each for each in valid if each.meta.on_epoch and each._computed is None]
    for logged in sorted(filter(_is_ours, due), key=_key_of):
        _compare_keys(logged)
        results._get_cache(logged, on_step)
    return stock(results, on_step)


def _is_ours(logged: Any) -> bool:
    """Whether its strategy has several ranks, and is ours or runs over a group of ours."""
    reduce = logged.meta.sync.fn
    strategy: Any = reduce.__self__ if inspect.ismethod(reduce) else None
    is_ours = isinstance(strategy, BaseStrategy) or (strategy and current_group())
    return bool(is_ours and strategy.world_size > 1)


def _key_of(logged: Any) -> str:
    loader = logged.meta.dataloader_idx
    return f"self.log({logged.meta.name!r}){'' if loader is None else f' of loader {loader}'}"


def _syncs_with_all_ranks(logged: Any) -> bool:
    sync, metric = logged.meta.sync, logged.value
    if sync.rank_zero_only:
        return False
    if logged.is_tensor:
        return bool(sync.should and sync.group is None)
    # Without torch.distributed we answer for it. A metric made of others has no state to sync.
    is_able = metric._defaults and (metric.distributed_available_fn() or not dist.is_available())
    is_due = metric._to_sync and metric._computed is None
    return bool(is_able and is_due and metric.process_group is None)


def _compare_keys(logged: Any) -> None:
    if not _syncs_with_all_ranks(logged):
        return
    key, group = _key_of(logged), current_group()
    if group and backend_of(group).compare(key):
        return
    dist.all_gather_object(keys := [key] * dist.get_world_size(), key)
    if len(set(keys)) > 1:
        sides = "".join(f"  rank {rank}: {each}\n" for rank, each in enumerate(keys))
        raise CollectiveError(
            f"The ranks disagree on which logged value to combine next.\n{sides}"
            "Every rank must log the same keys, and with on_step=True in the same order."
        )
