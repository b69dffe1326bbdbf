"""Ends a LearnerGroup's actors, and starts others as Ray Train's WorkerGroup did."""

import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray._private import state
from ray.exceptions import RayError
from ray.train._internal.worker_group import Worker, construct_metadata
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anyreduce._adapter import require_attributes

require_attributes(state, "actors")

_KILL_TIMEOUT = 60.0


class LearnerActors:
    """The actors of a LearnerGroup with remote learners, by rank."""

    def __init__(self, learners: Any) -> None:
        self._learners = learners

    def __len__(self) -> int:
        return len(self._learners._workers)

    def current(self) -> dict[int, Any]:
        return dict(enumerate(self._learners._workers))

    def start(self, rank: int, arguments: Mapping[str, Any]) -> Any:
        """Start an actor with the same class and resources as the others."""
        executor = self._learners._backend_executor
        workers = executor.worker_group
        options = workers._remote_cls.options(placement_group=workers._placement_group)
        actor = options.remote(**arguments)
        if hasattr(actor, "_set_learner_index_and_placement_group"):
            actor._set_learner_index_and_placement_group.remote(
                learner_index=rank, placement_group=executor._placement_group
            )
        return actor

    def adopt(self, actors: Mapping[int, Any], processes: list[Any]) -> None:
        """Make these the group's actors. `processes` is from `describe_process`."""
        for rank, actor in actors.items():
            workers = self._learners._backend_executor.worker_group.workers
            workers[rank], self._learners._workers[rank] = Worker(actor, processes[rank]), actor
        # Older Rays would wait for the answers of the old actors.
        for name in ("_update_request_tags", "_update_request_results"):
            getattr(self._learners, name, {}).clear()


def describe_process(_: object) -> Any:
    """Return what a Worker holds beside its actor. It runs in the actor."""
    return construct_metadata()


def end(actor: Any) -> None:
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


def death_check(actors: Mapping[int, Any]) -> Callable[[int], bool]:
    """Return a function, for any process of the cluster, that says whether a rank has died."""
    ids = {rank: actor._actor_id.hex() for rank, actor in actors.items()}

    def has_died(rank: int) -> bool:
        found: Any = state.actors(ids[rank])
        return bool(found["State"] == "DEAD")

    return has_died
