"""Keeps the state that anyreduce adds to a checkpoint from failing a save that stock could make."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from ray import cloudpickle
from ray.rllib.core import COMPONENT_METRICS_LOGGER
from ray.rllib.utils import checkpoints

from anyreduce._adapter import Stock, log, patch, summarize
from anyreduce_rllib._settings import KEY

T = TypeVar("T")


@contextlib.contextmanager
def left_out_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn(what, summarize(error))


def saved_if_possible(what: str, get_state: Callable[[], T]) -> T | None:
    """Return a copy of the state of an object of the user's, or else None, with a warning."""
    with left_out_on_error(what):
        return cast(T, cloudpickle.loads(cloudpickle.dumps(get_state())))
    return None


def with_own_metrics(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the metrics in `state`. Older Rays share their lists with it, and go on adding."""
    metrics = state.keys() & {COMPONENT_METRICS_LOGGER}
    return {**state, **{name: copy.deepcopy(state[name]) for name in metrics}}


def extra_state(state: Mapping[str, Any]) -> Any:
    """Return our entry of an Algorithm's or a Learner's state."""
    ours = state.get(KEY, {})
    return cloudpickle.loads(ours) if isinstance(ours, bytes) else ours


def pickle_it_inside_msgpack() -> None:
    """msgpack takes few types, and would turn a scheduler's or a buffer's into others."""

    @patch(checkpoints, "try_import_msgpack")
    def try_import_msgpack(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if (msgpack := stock(*args, **kwargs)) is None:
            return None

        def dump(state: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(state, dict) and KEY in state:
                state = state | {KEY: cloudpickle.dumps(state[KEY])}
            msgpack.dump(state, *args, **kwargs)

        return types.SimpleNamespace(**vars(msgpack) | {"dump": dump})


@functools.cache
def _warn(what: str, cause: str) -> None:
    log.warning("The state of %s cannot be saved, so it will start afresh: %s", what, cause)
