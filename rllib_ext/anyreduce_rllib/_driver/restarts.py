"""Replaces lost learners from the driver, in the LearnerGroup that they were part of."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError
from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce import AnyReduceError, CollectiveError
from anyreduce._adapter import Stock, log, patch, summarize
from anyreduce_rllib._learner import join_new_group, sync_of
from anyreduce_rllib._rendezvous import prepare_learners
from anyreduce_rllib._settings import Settings
from anyreduce_rllib._sync import Snapshot
from anyreduce_rllib._upstream import learner_actors
from anyreduce_rllib._upstream.learner_manager import (
    LearnerManager,
    describe_losses,
    install_manager,
    manager_of,
    outcomes_of,
)

T = TypeVar("T")

# For a new process to get its resources and import RLlib, however short the group's timeout is.
_START_TIMEOUT = 300.0
# For the other learners to answer, once one has already been waited for in vain.
_GRACE = 5.0
# The most of the driver's time that goes on copies of the learners' state.
_SHARE_FOR_COPIES = 0.05


class _Copy(NamedTuple):
    snapshot: Snapshot
    made_at: float
    seconds: float


class Restarts:
    """Recovers a LearnerGroup from lost learners, up to `max_restarts` times.

    Attributes:
        count: The restarts so far.
    """

    def __init__(self, learners: LearnerGroup, after_restart: Callable[[], None]) -> None:
        self.count = 0
        self._learners, self._after_restart = learners, after_restart
        self._settings = Settings.of(learners.config)
        self._actors = learner_actors.LearnerActors(learners)
        self._lock = threading.RLock()  # Evaluation may run on another thread.
        self._is_restarting = False
        self._raised: BaseException | None = None
        self._copy = self._fetch_state()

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
            self.run(lambda: self._manager.foreach_actor(_answer))

    def keep_copy(self, *, only_if_due: bool = False) -> None:
        """Copy the state to the driver, for when no learner survives."""
        age = time.monotonic() - self._copy.made_at
        if not (only_if_due and age * _SHARE_FOR_COPIES < self._copy.seconds):
            self._copy = self._fetch_state()

    @property
    def _manager(self) -> LearnerManager:
        manager = manager_of(self._learners)
        assert manager
        return manager

    def _fetch_state(self) -> _Copy:
        started, first = time.monotonic(), self._manager.healthy_actor_ids()[:1]
        (answer,) = self._manager.foreach_actor(_snapshot, remote_actor_ids=first)
        return _Copy(answer.get(), now := time.monotonic(), now - started)

    def _recover(self, error: BaseException) -> None:
        self._is_restarting = True
        try:
            while failure := self._restart(error):
                error = failure
        except BaseException as raised:
            self._raised = raised
            raise
        finally:
            self._is_restarting = False

    def _restart(self, error: BaseException) -> BaseException | None:
        """Return what this restart failed with. Raise if a restart is no cure for `error`."""
        if not isinstance(getattr(error, "cause", None) or error, CollectiveError | RayError):
            raise error  # From the user's own code.
        is_timeout = "a longer timeout" in str(error)
        self._ask_the_living(_answer, _GRACE if is_timeout else self._manager.patience)
        if not (self._manager.lost or is_timeout):
            raise error
        self._ask_the_living(_leave, self._manager.patience)
        self._manager.discard_errors()
        for rank in self._manager.lost:
            learner_actors.end(self._actors.current()[rank])
        if self.count >= self._settings.max_restarts:
            raise CollectiveError(
                f"The learners have had all of their max_restarts={self.count}.\n"
                f"{self._manager.loss_error() if self._manager.lost else error}"
            ) from error

        self.count += 1
        lost, newcomers = dict(self._manager.lost), {}
        self._warn(lost, error)
        try:
            if len(lost) < len(self._actors):
                self.keep_copy()
            for rank in lost:
                newcomers[rank] = self._actors.start(rank, self._copy.snapshot.arguments)
            self._open_group(newcomers)
            newcomers.clear()  # They are the group's now.
            self._after_restart()
        except BaseException as failure:
            for actor in newcomers.values():
                learner_actors.end(actor)
            if isinstance(failure, AnyReduceError | RayError):
                return failure
            raise
        return None

    def _ask_the_living(self, question: Callable[[Any], None], timeout: float) -> None:
        """Count as lost each learner that does not answer."""
        living = {k: v for k, v in self._actors.current().items() if k not in self._manager.lost}
        for rank, outcome in outcomes_of(living, question, timeout).items():
            if isinstance(outcome, BaseException):
                self._manager.mark_lost(rank, outcome)

    def _open_group(self, newcomers: Mapping[int, Any]) -> None:
        actors = self._actors.current() | dict(newcomers)
        trial = LearnerManager(list(actors.values()), self._learners.config)
        trial.patience += _START_TIMEOUT
        trial.abandoned = self._manager.abandoned

        def call(function: Callable[[Any], Any], ranks: Collection[int]) -> list[Any]:
            return [each.get() for each in trial.foreach_actor(function, remote_actor_ids=[*ranks])]

        processes = call(learner_actors.describe_process, actors)
        prepare_learners(call, len(actors), learner_actors.death_check(actors))
        call(functools.partial(join_new_group, snapshot=self._copy.snapshot), actors)
        self._actors.adopt(actors, processes)
        install_manager(self._learners)

    def _warn(self, lost: Mapping[int, BaseException], error: BaseException) -> None:
        if len(lost) < len(self._actors):
            source = "a survivor's last whole update"
        else:
            source = f"a copy that is {time.monotonic() - self._copy.made_at:.1f} s old"
        log.warning(
            "%s\nRestart %d of %d: the learners go on from %s.",
            describe_losses(lost) or summarize(error),
            self.count,
            self._settings.max_restarts,
            source,
        )


def restarts_of(learners: object) -> Restarts | None:
    return getattr(learners, "_anyreduce_restarts", None)


def restart_lost_learners(learners: Any, after_restart: Callable[[], None]) -> None:
    """Give `learners` their Restarts, and use it for the calls between two training steps."""
    learners._anyreduce_restarts = restarts = Restarts(learners, after_restart)

    def keep_copy() -> None:
        with contextlib.suppress(CollectiveError):  # The next call will find that loss.
            restarts.keep_copy()

    @patch(learners, "get_state")
    @patch(learners, "save_to_path")
    def read(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return restarts.run(lambda: stock(*args, **kwargs))

    @patch(learners, "set_state")
    @patch(learners, "restore_from_path")
    def write(stock: Stock, *args: Any, **kwargs: Any) -> None:
        restarts.replace_the_lost()
        restarts.run(lambda: stock(*args, **kwargs))
        keep_copy()

    @patch(learners, "foreach_learner")
    def foreach_learner(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """Never call the function twice, since it may change the learners."""
        restarts.replace_the_lost()
        results = stock(*args, **kwargs)
        keep_copy()
        return results


def _answer(_: object) -> None:
    pass


def _leave(learner: object) -> None:
    sync_of(learner).leave()


def _snapshot(learner: object) -> Snapshot:
    return sync_of(learner).snapshot()
