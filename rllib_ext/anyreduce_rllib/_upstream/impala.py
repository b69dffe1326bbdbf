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

from anyreduce._versions import replace_attribute, require_attributes


def trains_on_a_thread(learner: object) -> bool:
    return isinstance(learner, IMPALALearner)


def hands_to_the_thread(update_method: str) -> bool:
    """On older Rays, an update from episodes is made on the spot."""
    return update_method in vars(IMPALALearner)


@contextlib.contextmanager
def no_process_group_needed() -> Iterator[None]:
    """Their build() asks whether there is one, also of a torch that cannot say."""
    with contextlib.ExitStack() as undo:
        if not hasattr(torch.distributed, "is_initialized"):
            vars(torch.distributed)["is_initialized"] = lambda: False
            undo.callback(delattr, torch.distributed, "is_initialized")
        yield


def take_over_thread(
    learner: Any, rank: int, run: Callable[..., None], progress: threading.Event
) -> None:
    """The thread will call `run(update, **arguments)`, and set `progress` now and then."""
    require_attributes(learner, "_learner_thread")
    thread = learner._learner_thread
    replace_attribute(thread, "_update_method", functools.partial(run, thread._update_method))
    # Older Rays use neither.
    learner._agg_event, learner._rank = progress, rank


@contextlib.contextmanager
def hold_back_reports(learner: Any) -> Iterator[None]:
    """After each update the thread goes through the modules and the metrics, under these locks."""
    with getattr(learner, "_model_io_lock", contextlib.nullcontext()):  # noqa: SIM117
        with learner.metrics._threading_lock:
            yield


def feed_every_learner(algorithm: Any) -> None:
    """Older Rays give all aggregators to the first learner on "cuda:0", and then never train."""
    learners = algorithm.config.num_learners or 1
    assigned = getattr(algorithm, "_aggregator_actor_to_learner", None)
    if assigned and len(set(assigned.values())) < learners:
        assigned.update({aggregator: aggregator % learners for aggregator in assigned})


def end_state_server(algorithm: object) -> None:
    """An actor of newer Rays, which stop() forgets."""
    if (server := getattr(algorithm, "_env_runner_state_server", None)) and ray.is_initialized():
        ray.kill(server)


def leave_averaging_to(ours: type) -> None:
    """With several agents, stock sums the gradients itself, through torch.distributed."""
    stock = vars(IMPALATorchLearner).get("_uncompiled_update")
    if stock is None:
        return

    @functools.wraps(stock)
    def update(learner: Any, *args: Any, **kwargs: Any) -> Any:
        method = TorchLearner._uncompiled_update if isinstance(learner, ours) else stock
        return method(learner, *args, **kwargs)

    replace_attribute(IMPALATorchLearner, "_uncompiled_update", update)
