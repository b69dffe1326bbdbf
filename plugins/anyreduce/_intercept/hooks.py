"""Installs the wrappers, each as its module is imported. It imports no torch."""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._errors import DependencyError
from anyreduce._intercept.availability import answer_callers
from anyreduce._intercept.libuv import allow_stores_without_libuv
from anyreduce._launch.job import JOB_VARIABLE, secondary_marker
from anyreduce._log import print_to_stderr
from anyreduce._patch import patch
from anyreduce._process.first_cause import is_secondary
from anyreduce._process.shutdown import uncaught_error

_WRAPPED = {
    "torch.distributed.distributed_c10d": ("init_process_group", "new_group", "get_backend"),
    "torch.distributed.rendezvous": ("rendezvous",),
}
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.

# Closed after the script's own exit handlers, which may still use the default group.
after_the_script = contextlib.ExitStack()
_installed = False


def install() -> Callable[[], None]:
    """Return what must run at exit. The hooks that earlier releases have enabled call this too."""
    global _installed
    if not _installed:
        _installed = True
        # Each runs before torch.distributed, or anything else, takes names from its module.
        for module in _WRAPPED:
            wrapt.register_post_import_hook(_patch_module, module)
        wrapt.register_post_import_hook(_patch_package, "torch.distributed")
        wrapt.register_post_import_hook(_import_rllib_adapter, "ray.rllib")
    return _at_exit


def is_serving() -> bool:
    """Whether this process has opted in, by `anyreduce run` or `anyreduce enable`."""
    return _installed


def _patch_module(module: ModuleType) -> None:
    if not sys.modules["torch.distributed"].is_available():
        return  # The module is incomplete, and one_process stands in for it.
    for name in _WRAPPED[module.__name__]:
        patch(module, name)(functools.partial(_call_wrapper, name))


def _call_wrapper(name: str, /, *args: Any, **kwargs: Any) -> Any:
    wrappers = importlib.import_module("anyreduce._intercept.wrappers")  # torch is whole by now.
    return getattr(wrappers, name)(*args, **kwargs)


def _patch_package(dist: ModuleType) -> None:
    if dist.is_available():
        allow_stores_without_libuv(dist)
    else:
        from anyreduce._intercept.one_process import add_missing_names  # Few builds need it.

        add_missing_names(dist)
    answer_callers(dist)


def _import_rllib_adapter(rllib: ModuleType) -> None:
    try:
        importlib.import_module("anyreduce_rllib")
    except DependencyError as error:
        print_to_stderr(f"anyreduce: RLlib is not served, and runs as stock. {error}")


def _at_exit() -> None:
    if JOB_VARIABLE in os.environ and "RANK" in os.environ:
        _mark_secondary_failure(secondary_marker(os.environ[JOB_VARIABLE], os.environ["RANK"]))
    after_the_script.close()


def _mark_secondary_failure(marker: Path) -> None:
    """Leave `marker` if this rank has only lost a peer, over our backends or over torch's."""
    error = uncaught_error()
    from_torch = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
    from_gloo = isinstance(error, RuntimeError) and _GLOO_LOST_PEER.search(str(error))
    if is_secondary(error) or from_torch or from_gloo:
        with contextlib.suppress(OSError):
            marker.touch()
