"""What a checkpoint's files hold: the user's own classes, and the state that anyreduce adds.

That state must never fail a save that stock could make.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from ray import cloudpickle
from ray.rllib.core import COMPONENT_METRICS_LOGGER
from ray.train._internal.worker_group import RayTrainWorker

from anyreduce._adapter import Stock, log, summarize
from anyreduce_rllib._settings import KEY

T = TypeVar("T")
warn_once = functools.cache(log.warning)


@contextlib.contextmanager
def left_out_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = summarize(error)
        warn_once("The state of %s cannot be saved, so it will start afresh: %s", what, cause)


def saved_if_possible(what: str, get_state: Callable[[], T]) -> T | None:
    """Return a copy of the state of an object of the user's, or else None, with a warning."""
    with left_out_on_error(what):
        return cast(T, cloudpickle.loads(cloudpickle.dumps(get_state())))
    return None


def with_own_metrics(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the metrics in `state`. Older Rays share their lists with it, and go on adding."""
    names = state.keys() & {COMPONENT_METRICS_LOGGER}
    # deepcopy() refuses a tensor with a graph, such as the TD errors of an update that failed.
    return {**state, **{name: cloudpickle.loads(cloudpickle.dumps(state[name])) for name in names}}


def extra_state(state: Mapping[str, Any]) -> Any:
    """Return our entry of an Algorithm's or a Learner's state."""
    ours = state.get(KEY, {})
    return cloudpickle.loads(ours) if isinstance(ours, bytes) else ours


def import_msgpack(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Pickle our state. msgpack takes few types, and would turn a buffer's into others."""
    if (msgpack := stock(*args, **kwargs)) is None:
        return None

    def dump(state: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(state, dict) and KEY in state:
            state = state | {KEY: cloudpickle.dumps(state[KEY])}
        msgpack.dump(state, *args, **kwargs)

    return types.SimpleNamespace(**vars(msgpack) | {"dump": dump})


def own_class(cls: type) -> Any:
    """Return the class that was subclassed to make `cls`: for an actor, or for a LearnerGroup."""
    for name in ("__ray_actor_class__", "_anyreduce_own_class"):
        cls = vars(cls).get(name, cls)
    return cls.__bases__[0] if RayTrainWorker in cls.__bases__ else cls


def _dump(value: Any, *args: Any, **kwargs: Any) -> None:
    """Stock stores an actor's class by value, with the names or bytecode of all of its methods.

    Ours are among them, whether or not the config has opted in.
    """
    if isinstance(value, dict) and "ctor_args_and_kwargs" in value:
        value = value | {"class": own_class(value["class"])}
    cloudpickle.dump(value, *args, **kwargs)


# For RLlib's checkpoints, since a Tune trial's class would not see a patched save_to_path().
PICKLE = types.SimpleNamespace(**vars(cloudpickle) | {"dump": _dump})
