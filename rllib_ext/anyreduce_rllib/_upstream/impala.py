"""IMPALA's and APPO's Learners, which train on a thread of their own."""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from ray.rllib.algorithms.impala import impala_learner
from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from anyreduce._adapter import Stock, patch, replace, require_attributes

_NO_PROCESS_GROUP = types.SimpleNamespace(is_initialized=lambda: False)
_this_thread = threading.local()


class _Torch:
    """torch as impala_learner.py sees it: with no process group, on a thread that works for us."""

    def __getattr__(self, name: str) -> Any:
        if name == "distributed" and getattr(_this_thread, "is_ours", False):
            return _NO_PROCESS_GROUP
        return getattr(torch, name)


def hide_the_process_group() -> None:
    """Keep build() and the thread off torch.distributed, which may be missing.

    Where it is there, the thread of Ray 2.54 to 2.60 calls barrier() after each few batches. It
    counts those that we drop, so its barrier would meet another learner's other collective.
    """
    if hasattr(impala_learner, "torch"):
        replace(impala_learner, "torch", _Torch())


def trains_on_a_thread(learner: object) -> bool:
    return isinstance(learner, IMPALALearner)


def hands_to_the_thread(update_method: str) -> bool:
    """Whether this method only queues the batch. On older Rays, one for episodes trains on it."""
    return update_method in vars(IMPALALearner)


@contextlib.contextmanager
def no_process_group_needed() -> Iterator[None]:
    """Hide the process group for a block, on this thread. It may build a stock Learner later."""
    _this_thread.is_ours = True
    try:
        yield
    finally:
        _this_thread.is_ours = False


def queue_of(learner: Any) -> Any:
    """Return what holds the batches that wait for the thread. Its type varies with the release."""
    return learner._learner_thread_in_queue


def take_over_thread(
    learner: Any, rank: int, run: Callable[..., None], progress: threading.Event
) -> None:
    """Have the learner's thread call `run(update, **arguments)`, and set `progress` at times."""
    require_attributes(learner, "_learner_thread")
    thread = learner._learner_thread
    update = thread._update_method

    def on_the_thread(**arguments: Any) -> None:
        _this_thread.is_ours = True
        run(update, **arguments)

    replace(thread, "_update_method", on_the_thread)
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
