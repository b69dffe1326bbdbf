"""The LearnerGroup of a config that has opted in."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.exceptions import RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from typing_extensions import override

from anyreduce import AnyReduceError, CollectiveError, Plan
from anyreduce._adapter import Stock, announce, replace
from anyreduce_rllib._checkpoints import missing_from_learner_group, open_whole, save_whole
from anyreduce_rllib._driver.actor_manager import LearnerManager
from anyreduce_rllib._driver.building import apply_device_option, require_hardware
from anyreduce_rllib._driver.restarts import Restarts
from anyreduce_rllib._fast.paths import PATHS, Path, paths_of
from anyreduce_rllib._learner.mixin import AnyReduceLearner, sync_of
from anyreduce_rllib._placement import require_placed_as_asked
from anyreduce_rllib._rendezvous import RendezvousBackendConfig
from anyreduce_rllib._resources import warn_if_gpus_are_taken
from anyreduce_rllib._settings import Settings, calling_as_opted_in, opted_in, served

T = TypeVar("T")


def init(stock: Stock, learners: Any, *, config: AlgorithmConfig, **kwargs: Any) -> None:
    """Mix our class in. RLlib has no option for the class of a LearnerGroup."""
    if not opted_in(config := served(config)):
        stock(learners, config=config, **kwargs)
        return
    learners.__class__ = _with_anyreduce(learners.__class__)
    try:
        # A LearnerGroup can be built with no Algorithm, and so with no validation.
        config = config.copy(copy_frozen=False)
        apply_device_option(config)
        alone = config.copy(copy_frozen=False).env_runners(num_env_runners=0)
        require_hardware(alone.evaluation(evaluation_num_env_runners=0))
        warn_if_gpus_are_taken(config)
        stock(learners, config=config, **kwargs)
        if learners.is_remote:
            learners.manage_actors()
        learners.fetch_plan()
        if learners.is_remote and Settings.of(config).max_restarts:
            learners.restarts = Restarts(learners)
    except BaseException as error:
        # Left to __del__, a half-built group starts a new cluster and hangs the exit.
        if learners._backend_executor:
            learners._backend_executor.shutdown(graceful_termination=False)
        learners._is_shut_down = True
        if isinstance(error, RayTaskError) and isinstance(error.cause, AnyReduceError):
            raise error.cause from error
        raise


def backend(stock: Stock, learner_class: Any) -> object:
    """Open no process group for ours. Stock does for any remote learner, over NCCL on a GPU."""
    is_ours = issubclass(learner_class, AnyReduceLearner)
    return RendezvousBackendConfig() if is_ours else stock(learner_class)


class AnyReduceLearnerGroup(LearnerGroup):
    """Shares out whole episodes, saves whole, and outlasts the loss of a learner.

    Attributes:
        plan: Where the learners run, and over which backend.
        manager: Makes the calls to remote learners.
        restarts: Replaces lost learners, under `max_restarts`.
    """

    plan: Plan = None  # type: ignore[assignment]
    manager: LearnerManager | None = None
    restarts: Restarts | None = None
    _backend_executor: Any = None

    def manage_actors(self) -> None:
        self.manager = LearnerManager(list(self._workers or ()), self.config)
        replace(self, "_worker_manager", self.manager)

    def fetch_plan(self) -> None:
        plan = next(iter(self.foreach_learner(lambda each: sync_of(each).group.plan))).get()
        require_placed_as_asked(self.config, self)
        earlier, self.plan = self.plan, plan
        if str(earlier) != str(plan):
            announce(plan)

    def report(self, paths_of_runners: set[Path]) -> dict[str, Any]:
        """Return our entry of a training result."""
        timings, paths = zip(*self._recovering(self._ask_each, _take_report), strict=True)
        communicating, updating = map(sum, zip(*timings, strict=True))
        in_use = paths_of_runners.union(*paths)
        plan, device = self.plan, self.plan.ranks[0].device
        return {
            "device": device,
            "backend": plan.backend,
            "communication_share": communicating / updating if updating and timings[1:] else 0.0,
            "fast_paths": {path: path in in_use for path in PATHS},
            "restarts": self.restarts.count if self.restarts else 0,
            # TensorBoard takes only numbers, so there the words go into the name.
            "learners": {device.partition(":")[0]: {plan.backend: len(plan.ranks)}},
        }

    @override
    def update(self, *args: Any, **kwargs: Any) -> Any:
        with calling_as_opted_in():
            return super().update(*args, **kwargs)

    def _update(self, *args: Any, **kwargs: Any) -> Any:
        """Before Ray 2.44, every update comes through here."""
        with calling_as_opted_in():
            return super()._update(*args, **kwargs)  # type: ignore[misc]

    @override
    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        return self._recovering(self._from_a_survivor, super().get_state, *args, **kwargs)

    @override
    def save_to_path(self, *args: Any, **kwargs: Any) -> Any:
        save = functools.partial(self._from_a_survivor, super().save_to_path)
        return self._recovering(save_whole, save, *args, **kwargs)

    @override
    def set_state(self, *args: Any, **kwargs: Any) -> None:
        with self._changing_learners():
            self._recovering(super().set_state, *args, **kwargs)

    @override
    def restore_from_path(self, path: Any, **options: Any) -> None:
        folder = open_whole(path, options, missing_from_learner_group)
        with self._changing_learners():
            self._recovering(folder.pass_to, super().restore_from_path, like=path, **options)

    @override
    def foreach_learner(self, *args: Any, **kwargs: Any) -> Any:
        """Never call the function twice, since it may change the learners."""
        with self._changing_learners():
            return super().foreach_learner(*args, **kwargs)

    @override
    def shutdown(self) -> None:
        """Keep __del__ from starting a new cluster, to end learners that are gone already."""
        if self.manager and not ray.is_initialized():
            self._is_shut_down = True
        else:
            super().shutdown()  # type: ignore[no-untyped-call]

    def _recovering(self, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        call = functools.partial(method, *args, **kwargs)
        return self.restarts.run(call) if self.restarts else call()

    @contextlib.contextmanager
    def _changing_learners(self) -> Iterator[None]:
        if self.restarts:
            self.restarts.replace_the_lost()
        yield
        if self.restarts:
            with contextlib.suppress(CollectiveError):  # The next call will find that loss.
                self.restarts.keep_copy()

    def _from_a_survivor(self, read: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Ask again, if the first learner turns out to be dead."""
        while manager := self.manager:
            known = len(manager.lost)
            # Saving takes the state apart, and with none left would skip the learner in silence.
            fresh = {"state": dict(kwargs["state"])} if kwargs.get("state") else {}
            try:
                return read(*args, **kwargs | fresh)
            except CollectiveError:
                if len(manager.lost) == known:
                    raise
        return read(*args, **kwargs)

    def _ask_each(self, question: Callable[[Any], T]) -> list[T]:
        return self.manager.ask_each(question) if self.manager else [question(self._learner)]


def _take_report(learner: object) -> tuple[tuple[float, float], set[Path]]:
    return sync_of(learner).take_timings(), paths_of(learner).take_used()


@functools.cache
def _with_anyreduce(own: type) -> type:
    if issubclass(own, AnyReduceLearnerGroup):
        return own
    members = {"__module__": own.__module__, "_anyreduce_own_class": own}
    ahead = () if own is LearnerGroup else (own,)  # A user's overrides see the caller's arguments.
    return type(own.__name__, (*ahead, AnyReduceLearnerGroup), members)
