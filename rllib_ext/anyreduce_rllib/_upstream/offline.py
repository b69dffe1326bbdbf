"""Algorithms that read their data through Ray Data, and have no env runners."""

import functools
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.utils.checkpoints import Checkpointable

from anyreduce._versions import replace_attribute
from anyreduce_rllib._settings import opted_in

_PREFETCH_LAG = 2.0


def copies_the_local_learner(config: AlgorithmConfig) -> bool:
    """Older Rays send it whole to data workers that have no GPU, and then wait for ever."""
    return bool(config.is_offline) and "learner" in inspect.signature(OfflinePreLearner).parameters


def let_them_restore() -> None:
    """Stock goes on to update env runners, and these have none."""
    stock: Callable[..., None] = Algorithm.restore_from_path

    @functools.wraps(stock)
    def restore_from_path(algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
        if opted_in(algorithm.config) and algorithm.env_runner_group is None:
            Checkpointable.restore_from_path(algorithm, *args, **kwargs)
        else:
            stock(algorithm, *args, **kwargs)

    replace_attribute(Algorithm, "restore_from_path", restore_from_path)


def release_data(algorithm: Any) -> None:
    """Ray Data's actors live for as long as an iterator does."""
    if getattr(algorithm, "offline_data", None) is None:
        return
    algorithm.offline_data.batch_iterators = None
    local_learner = getattr(algorithm.learner_group, "_learner", None)
    if epoch := getattr(getattr(local_learner, "iterator", None), "_epoch_iterator", None):
        epoch.close()
        # One that is still prefetching when Ray shuts down ends the whole process.
        deadline = time.monotonic() + _PREFETCH_LAG
        for thread in threading.enumerate():
            if thread.name == "iter_threaded":
                thread.join(max(deadline - time.monotonic(), 0))
