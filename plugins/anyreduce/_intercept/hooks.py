"""Runs as each Python process of a job starts, so it imports no torch."""

import atexit
import contextlib
import functools
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from anyreduce._errors import BackendError
from anyreduce._launch.job import JOB_VARIABLE, after_the_script, follower_mark
from anyreduce._process.shutdown import uncaught_error

_SERVED = ("init_process_group", "new_group", "get_backend")
_LOST_PEER = ("CollectiveError", "DistError")
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.
_NO_DISTRIBUTED = (
    "This torch was built without torch.distributed, so a script that uses it cannot run "
    "unedited.\nReplace init_process_group() with `group = anyreduce.init()`, and "
    "DistributedDataParallel(model) with `group.wrap(model)`."
)


def install() -> None:
    # This module is done before torch.distributed, or anything else, takes names from it.
    wrapt.register_post_import_hook(_step_in, "torch.distributed.distributed_c10d")
    wrapt.register_post_import_hook(_watch_stores, "torch.distributed.rendezvous")
    wrapt.register_post_import_hook(_explain_absence, "torch.distributed")
    atexit.register(after_the_script.close)
    if JOB_VARIABLE in os.environ and "RANK" in os.environ:
        mark = follower_mark(Path(os.environ[JOB_VARIABLE]), os.environ["RANK"])
        atexit.register(_own_up_to_following, mark)


def _step_in(c10d: ModuleType) -> None:
    for name in _SERVED:
        setattr(c10d, name, _served(name, getattr(c10d, name)))


def _watch_stores(module: ModuleType) -> None:
    vars(module)["rendezvous"] = _served("rendezvous", module.rendezvous)


def _served(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        serving = importlib.import_module("anyreduce._intercept.wrappers")
        return getattr(serving, name)(stock, *args, **kwargs)

    return call


def _explain_absence(dist: ModuleType) -> None:
    def init_process_group(*args: object, **kwargs: object) -> NoReturn:
        raise BackendError(_NO_DISTRIBUTED)

    def missing(name: str) -> NoReturn:  # hasattr() must go on saying no.
        raise AttributeError(f"torch.distributed has no attribute {name!r}. {_NO_DISTRIBUTED}")

    if not dist.is_available():
        vars(dist).update(init_process_group=init_process_group, __getattr__=missing)


def _own_up_to_following(mark: Path) -> None:
    """A rank that has lost a peer can be the first of the two to finish exiting."""
    error = uncaught_error()
    by_kind = any(kind.__name__ in _LOST_PEER for kind in type(error).__mro__)
    if by_kind or (isinstance(error, RuntimeError) and _GLOO_LOST_PEER.search(str(error))):
        with contextlib.suppress(OSError):
            mark.touch()
