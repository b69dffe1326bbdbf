"""Replaces lost learners and their actors, in the LearnerGroup that they were part of."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import ray
from ray._private import state
from ray.exceptions import RayError
from ray.train._internal.worker_group import Worker, construct_metadata
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anyreduce import AnyReduceError, CollectiveError
from anyreduce._adapter import is_timeout, log, replace, summarize
from anyreduce_rllib._compat import COUNTS_ANSWERS, KNOWS_ITS_INDEX
from anyreduce_rllib._driver.actor_manager import LearnerManager, cause_of
from anyreduce_rllib._learner.mixin import join_new_group, sync_of
from anyreduce_rllib._learner.sync import Snapshot
from anyreduce_rllib._rendezvous import prepare_learners
from anyreduce_rllib._settings import Settings

T = TypeVar("T")

# For a new process to get its resources and import RLlib, however short the group's timeout is.
_START_TIMEOUT = 300.0
# For the other learners to answer, once one has already been waited for in vain.
_GRACE = 5.0
# The most of the driver's time that goes on copies of the learners' state.
_SHARE_FOR_COPIES = 0.05
_KILL_TIMEOUT = 60.0


class Restarts:
    """Recovers a LearnerGroup from lost learners, up to `max_restarts` times.

    Attributes:
        count: The restarts so far.
    """

    def __init__(self, learners: Any) -> None:
        self.count = 0
        self._learners = learners
        self._settings = Settings.of(learners.config)
        self._lock = threading.RLock()  # Evaluation may run on another thread.
        self._is_restarting = False
        self._raised: BaseException | None = None
        self.keep_copy()

    def run(self, call: Callable[[], T]) -> T:
        """Make the call, and again after each restart that it leads to."""
        while True:
            manager = self._manager
            try:
                return call()
            except (CollectiveError, RayError) as error:
                with self._lock:
                    if self._is_restarting or error is self._raised:
                        raise
                    # Another thread may have dealt with this loss meanwhile.
                    if manager is self._manager or not isinstance(error, CollectiveError):
                        self._recover(error)

    def replace_the_lost(self) -> None:
        if not self._is_restarting:
            self.run(lambda: self._manager.foreach_actor(lambda _: None))

    def keep_copy(self) -> None:
        """Copy the state to the driver, for when no learner survives."""
        started, first = time.monotonic(), self._manager.healthy_actor_ids()[:1]
        (answer,) = self._manager.foreach_actor(
            lambda each: sync_of(each).snapshot(), remote_actor_ids=first
        )
        self._copy: Snapshot = answer.get()
        self._copied_at = time.monotonic()
        self._next_copy_at = self._copied_at + (self._copied_at - started) / _SHARE_FOR_COPIES

    def keep_copy_if_due(self) -> None:
        if time.monotonic() >= self._next_copy_at:
            self.run(self.keep_copy)

    @property
    def _manager(self) -> LearnerManager:
        return cast(LearnerManager, self._learners.manager)  # Each restart makes a new one.

    def _recover(self, error: BaseException) -> None:
        try:
            with replace(self, "_is_restarting", True):
                while failure := self._restart(error):
                    error = failure
        except BaseException as raised:
            self._raised = raised
            raise

    def _restart(self, error: BaseException) -> BaseException | None:
        """Return what this restart failed with. Raise if a restart is no cure for `error`."""
        if not isinstance(cause_of(error), CollectiveError | RayError):
            raise error  # From the user's own code.
        manager, timed_out = self._manager, is_timeout(cause_of(error))
        manager.ask_the_living(lambda _: None, _GRACE if timed_out else manager.patience)
        if not (manager.lost or timed_out):
            raise error
        manager.ask_the_living(lambda each: sync_of(each).leave(), manager.patience)
        manager.discard_errors()
        for rank in manager.lost:
            _end(manager.handles[rank])
        if self.count >= self._settings.max_restarts:
            raise CollectiveError(
                f"The learners have had all of their max_restarts={self.count}.\n"
                f"{manager.loss_error() if manager.lost else error}"
            ) from error

        self.count += 1
        lost, newcomers = list(manager.lost), {}
        has_survivors = len(lost) < len(manager.handles)
        copy = f"a copy that is {time.monotonic() - self._copied_at:.1f} s old"
        log.warning(
            "%s\nRestart %d of %d: the learners go on from %s.",
            manager.describe_losses() or summarize(error),
            self.count,
            self._settings.max_restarts,
            "a survivor's last whole update" if has_survivors else copy,
        )
        try:
            if has_survivors:
                self.keep_copy()
            for rank in lost:
                newcomers[rank] = self._start_actor(rank)
            self._open_group(newcomers)
            newcomers.clear()  # They are the group's now.
            self._learners.fetch_plan()
        except BaseException as failure:
            for actor in newcomers.values():
                _end(actor)
            if isinstance(failure, AnyReduceError | RayError):
                return failure
            raise
        return None

    def _start_actor(self, rank: int) -> Any:
        """Start one with the same class and resources as the others, as Ray Train did."""
        executor = self._learners._backend_executor
        workers = executor.worker_group
        options = workers._remote_cls.options(placement_group=workers._placement_group)
        actor = options.remote(**self._copy.arguments)
        if KNOWS_ITS_INDEX:
            actor._set_learner_index_and_placement_group.remote(
                learner_index=rank, placement_group=executor._placement_group
            )
        return actor

    def _open_group(self, newcomers: Mapping[int, Any]) -> None:
        learners, actors = self._learners, self._manager.handles | dict(newcomers)
        trial = LearnerManager(list(actors.values()), learners.config)
        trial.patience += _START_TIMEOUT
        trial.abandoned = self._manager.abandoned

        def call(function: Callable[[Any], Any], ranks: Collection[int]) -> list[Any]:
            return [each.get() for each in trial.foreach_actor(function, remote_actor_ids=[*ranks])]

        processes = call(lambda _: construct_metadata(), actors)
        prepare_learners(call, len(actors), _death_check(actors))
        call(functools.partial(join_new_group, snapshot=self._copy), actors)
        workers = learners._backend_executor.worker_group.workers
        for rank, actor in actors.items():
            workers[rank], learners._workers[rank] = Worker(actor, processes[rank]), actor
        if COUNTS_ANSWERS:  # It would wait for those of the old actors.
            learners._update_request_tags.clear()
            learners._update_request_results.clear()
        learners.manage_actors()


def _end(actor: Any) -> None:
    """End an actor, and its process. One that is frozen would ignore Ray, and keep its GPU."""
    found: Any = state.actors(actor._actor_id.hex())
    if found["State"] == "ALIVE":

        def kill(pid: int) -> None:  # Nested, so that the task does not import RLlib.
            os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))

        address = found["Address"]
        node = NodeAffinitySchedulingStrategy(address["NodeID"], soft=False)
        task = ray.remote(kill).options(num_cpus=0, scheduling_strategy=node, max_retries=0)
        with contextlib.suppress(RayError):  # The process or its node is gone already.
            ray.get(task.remote(found["Pid"]), timeout=_KILL_TIMEOUT)
    ray.kill(actor)


def _death_check(actors: Mapping[int, Any]) -> Callable[[int], bool]:
    """Return a function, for any process of the cluster, that says whether a rank has died."""
    ids = {rank: actor._actor_id.hex() for rank, actor in actors.items()}

    def has_died(rank: int) -> bool:
        found: Any = state.actors(ids[rank])
        return bool(found["State"] == "DEAD")

    return has_died
