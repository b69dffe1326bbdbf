"""IMPALA's and APPO's Learners, which train on a thread of their own."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from anyreduce._adapter import Stock, patch, replace, require_attributes


def trains_on_a_thread(learner: object) -> bool:
    return isinstance(learner, IMPALALearner)


def hands_to_the_thread(update_method: str) -> bool:
    """Whether this method only queues the batch. On older Rays, one for episodes trains on it."""
    return update_method in vars(IMPALALearner)


def no_process_group_needed() -> contextlib.ExitStack:
    """Add torch.distributed.is_initialized for a block, where it is missing. build() calls it."""
    if hasattr(torch.distributed, "is_initialized"):
        return contextlib.ExitStack()
    return replace(torch.distributed, "is_initialized", lambda: False, must_exist=False)


def take_over_thread(
    learner: Any, rank: int, run: Callable[..., None], progress: threading.Event
) -> None:
    """Have the learner's thread call `run(update, **arguments)`, and set `progress` at times."""
    require_attributes(learner, "_learner_thread")
    thread = learner._learner_thread
    replace(thread, "_update_method", functools.partial(run, thread._update_method))
    replace(learner, "_agg_event", progress, must_exist=False)  # Older Rays use neither.
    replace(learner, "_rank", rank, must_exist=False)


@contextlib.contextmanager
def hold_back_reports(learner: Any) -> Iterator[None]:
    """Take the locks under which the thread reads the modules and metrics after each update."""
    with getattr(learner, "_model_io_lock", contextlib.nullcontext()):  # noqa: SIM117
        with learner.metrics._threading_lock:
            yield


def feed_every_learner(algorithm: Any) -> None:
    """Share out the aggregators. Older Rays give all to the first learner, and never train."""
    learners = algorithm.config.num_learners or 1
    assigned = getattr(algorithm, "_aggregator_actor_to_learner", None)
    if assigned and len(set(assigned.values())) < learners:
        assigned.update({aggregator: aggregator % learners for aggregator in assigned})


def end_state_server(algorithm: object) -> None:
    """End an actor of newer Rays that stop() forgets."""
    if (server := getattr(algorithm, "_env_runner_state_server", None)) and ray.is_initialized():
        ray.kill(server)


def leave_averaging_to(ours: type) -> None:
    """Skip stock's own sum of the gradients of several agents, which needs torch.distributed."""
    if "_uncompiled_update" not in vars(IMPALATorchLearner):
        return

    @patch(IMPALATorchLearner, "_uncompiled_update")
    def update(stock: Stock, learner: Any, *args: Any, **kwargs: Any) -> Any:
        method = TorchLearner._uncompiled_update if isinstance(learner, ours) else stock
        return method(learner, *args, **kwargs)
