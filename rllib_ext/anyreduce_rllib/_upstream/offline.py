"""Fixes for offline algorithms, which read through Ray Data and have no env runners."""

import inspect
import threading
import time
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.utils.checkpoints import Checkpointable

from anyreduce._adapter import Stock, patch
from anyreduce_rllib._settings import opted_in

_PREFETCH_LAG = 2.0


def copies_the_local_learner(config: AlgorithmConfig) -> bool:
    """Whether Ray sends the learner to data workers. Those have no GPU, and Ray then hangs."""
    return bool(config.is_offline) and "learner" in inspect.signature(OfflinePreLearner).parameters


def restore_without_env_runners() -> None:
    """Skip the update of env runners after a restore, since these algorithms have none."""

    @patch(Algorithm, "restore_from_path")
    def restore_from_path(stock: Stock, algorithm: Algorithm, *args: Any, **kwargs: Any) -> None:
        if opted_in(algorithm.config) and algorithm.env_runner_group is None:
            Checkpointable.restore_from_path(algorithm, *args, **kwargs)
        else:
            stock(algorithm, *args, **kwargs)


def release_data(algorithm: Any) -> None:
    """Close the data iterators, which keep Ray Data's actors alive."""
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
