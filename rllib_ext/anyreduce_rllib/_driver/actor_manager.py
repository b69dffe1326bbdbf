"""Makes the driver's calls to remote learners, and handles a learner that is lost.

Stock takes any learner that raises out of service, and with it the weights that it holds.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.actor_manager import (
    FaultTolerantActorManager,
    RemoteCallResults,
    ResultOrError,
)
from typing_extensions import override

from anyreduce import CollectiveError
from anyreduce._adapter import (
    Failure,
    Stopwatch,
    first_cause,
    is_secondary,
    summarize,
    timeout_error,
)
from anyreduce_rllib._settings import Settings

# How long a learner's own error may take to arrive, after another has complained of it.
_CAUSE_TIMEOUT = 3.0
_POLL_INTERVAL = 1.0
_RESUME = "then call stop(), and resume with anyreduce_rllib.restore()."


class LearnerManager(FaultTolerantActorManager):
    """An actor manager that raises the first cause of a failure, and keeps live learners.

    Attributes:
        handles: The learners' actors, by rank.
        lost: The cause for each learner that is dead, or has been given up on.
        has_failed: Whether a call has ended in a CollectiveError.
        abandoned: Calls that were still under way when another failed.
        patience: The longest wait for an answer. Only where learners are restarted is there one.
    """

    def __init__(self, actors: list[Any], config: AlgorithmConfig) -> None:
        self._most_in_flight = config.max_requests_in_flight_per_learner
        super().__init__(actors, max_remote_requests_in_flight_per_actor=self._most_in_flight)
        self.handles = dict(enumerate(actors))
        self.lost: dict[int, BaseException] = {}
        self.has_failed = False
        self.abandoned: list[Any] = []
        settings = Settings.of(config)
        self._timeout, self.patience = settings.options.timeout, math.inf
        if settings.max_restarts:
            # A learner that waits for a frozen one, late in an update, must get to say so.
            self.patience = self._timeout if len(actors) == 1 else 2 * self._timeout
        self._since_sent = Stopwatch()

    def _mark_lost(self, learner: int, cause: BaseException) -> None:
        self.lost[learner], self.has_failed = cause, True
        self.set_actor_state(learner, healthy=False)

    def ask_each(self, question: Callable[[Any], Any]) -> list[Any]:
        results: Any = self.foreach_actor(question, timeout_seconds=self._timeout)
        answers = {result.actor_id: result.get() for result in results}
        if silent := self.handles.keys() - answers.keys():
            raise self._timeout_error(min(silent), self._timeout)
        return list(answers.values())

    def ask_the_living(self, question: Callable[[Any], None], timeout: float) -> None:
        """Count as lost each learner that does not answer."""
        living = {rank: actor for rank, actor in self.handles.items() if rank not in self.lost}
        pending = {actor.apply.remote(question): rank for rank, actor in living.items()}
        for learner, error in _errors_of(pending, timeout):
            self._mark_lost(learner, error)
        for learner in pending.values():
            self._mark_lost(learner, TimeoutError("it has stopped answering"))

    def raise_any_loss_behind(self, error: RayError) -> None:
        # A known loss must not hide the error of a replacement that cannot be built.
        is_its_own = isinstance(error, RayTaskError) and not is_secondary(error.cause)
        if not (self.lost and is_its_own):
            self.foreach_actor(lambda _: None, timeout_seconds=_CAUSE_TIMEOUT)

    @override
    def healthy_actor_ids(self) -> list[int]:
        if len(self.lost) == self.num_actors():
            raise self.loss_error()
        return super().healthy_actor_ids()

    @override
    def num_healthy_actors(self) -> int:
        return self.num_actors()  # get_state() insists on it, yet needs only one.

    @override
    def foreach_actor(self, *args: Any, **kwargs: Any) -> RemoteCallResults:
        if self.lost and not kwargs.get("remote_actor_ids"):
            raise self.loss_error()
        return super().foreach_actor(*args, **kwargs)

    @override
    def foreach_actor_async(self, *args: Any, **kwargs: Any) -> int:
        """Send to all or to none, since an update needs every learner."""
        if self.lost:
            raise self.loss_error()
        calls: Any = self._in_flight_req_to_actor_id
        in_flight = collections.Counter(learner for _, learner in calls.values())
        for learner, requests in in_flight.items():
            if requests < self._most_in_flight:
                continue
            # The driver samples between two calls. A much longer gap was a pause of the job.
            if self._since_sent.read(blocked=self._timeout / 4) > self._timeout:
                raise self._timeout_error(learner, self._timeout)
            return 0
        self._since_sent = Stopwatch()
        return super().foreach_actor_async(*args, **kwargs)

    @override
    def _fetch_result(
        self,
        *,
        remote_actor_ids: list[int],
        remote_calls: list[Any],
        tags: list[str],
        timeout_seconds: float | None = None,
        return_obj_refs: bool = False,
        mark_healthy: bool = False,
    ) -> tuple[list[Any], RemoteCallResults]:
        pending = dict(zip(remote_calls, remote_actor_ids, strict=True))
        limit = self.patience if timeout_seconds is None else timeout_seconds
        answers = {}
        # One by one: the others may be waiting for a learner that has failed.
        for learner, call in _as_ready(pending, limit):
            try:
                answers[call] = call if return_obj_refs else ray.get(call)
            except RayError as error:
                cause = self._first_cause(learner, error, pending)
                self._abandon(pending)
                raise cause from error
        if pending and timeout_seconds is None:
            self._abandon(pending)
            raise self._timeout_error(min(pending.values()), limit)
        results = RemoteCallResults()
        for call, learner, tag in zip(remote_calls, remote_actor_ids, tags, strict=True):
            if call in answers:
                results.add_result(learner, ResultOrError(result=answers[call]), tag)
        return [call for call in remote_calls if call in answers], results

    def discard_errors(self) -> None:
        """Fetch those that a loss has led to. Ray would print each that nobody has fetched."""
        calls = dict.fromkeys([*self.abandoned, *self._in_flight_req_to_actor_id], 0)
        self.abandoned.clear()
        list(_errors_of(calls, timeout=0))

    def _timeout_error(self, learner: int, timeout: float) -> CollectiveError:
        self.has_failed = True
        return timeout_error(
            f"Learner {learner} has not answered for {timeout:g} s.\n"
            "See what that process is doing. If it is only slow, give a longer timeout."
        )

    def _abandon(self, calls: Iterable[Any]) -> None:
        if self.patience < math.inf:  # Otherwise, nothing would discard them.
            self.abandoned.extend(calls)

    def _first_cause(self, learner: int, error: RayError, pending: dict[Any, int]) -> BaseException:
        errors = itertools.chain([(learner, error)], _errors_of(pending, _CAUSE_TIMEOUT))
        failure = first_cause(Failure(rank, e, is_secondary(cause_of(e))) for rank, e in errors)
        assert failure
        assert isinstance(failure.error, RayError)
        learner, error = failure.rank, failure.error
        if isinstance(error, RayActorError | OutOfMemoryError):
            self._mark_lost(learner, error)
            return self.loss_error()
        self.has_failed |= failure.secondary
        return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error

    def describe_losses(self) -> str:
        """Return a line for each, by rank: the order in which Ray reports deaths is chance."""
        lost = sorted(self.lost.items())
        return "\n".join(f"Lost learner {rank}: {summarize(cause)}" for rank, cause in lost)

    def loss_error(self) -> CollectiveError:
        if len(self.lost) < self.num_actors():
            advice = "The others still hold the model: call save_to_path(),"
        else:
            advice = "No learner is left to save the model. Find your last checkpoint,"
        return CollectiveError(f"{self.describe_losses()}\n{advice} {_RESUME}")


def cause_of(error: BaseException) -> BaseException:
    """Return what a learner raised, if `error` is Ray's report of that."""
    return error.cause if isinstance(error, RayTaskError) else error


def _as_ready(pending: dict[Any, int], timeout: float) -> Iterator[tuple[int, Any]]:
    """Take each call out of `pending` as it ends, with its learner. A pause counts as no time."""
    stopwatch = Stopwatch()
    while pending:
        left = max(timeout - stopwatch.read(blocked=_POLL_INTERVAL), 0)
        ready = ray.wait(list(pending), timeout=min(left, _POLL_INTERVAL))[0]
        if ready:
            yield pending.pop(ready[0]), ready[0]
        elif not left:
            return


def _errors_of(pending: dict[Any, int], timeout: float) -> Iterator[tuple[int, RayError]]:
    """Yield the error of each call that fails, with its learner, as the calls end."""
    for learner, call in _as_ready(pending, timeout):
        try:
            ray.get(call)
        except RayError as error:
            yield learner, error
