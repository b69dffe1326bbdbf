"""Installs the wrappers, each as its module is imported. It imports no torch."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._c10d.timeouts import give_nccl_a_default_timeout
from anyreduce._errors import DependencyError
from anyreduce._intercept import idle_gpus
from anyreduce._intercept.availability import answer_callers, explain_answer
from anyreduce._intercept.callers import is_being_imported
from anyreduce._intercept.stores import explain_missing_launcher, mend_stores
from anyreduce._launch.job import JOB_VARIABLE, secondary_marker
from anyreduce._log import print_to_stderr
from anyreduce._patch import patch
from anyreduce._process.exits import EXITS_VARIABLE
from anyreduce._process.first_cause import is_secondary
from anyreduce._process.shutdown import uncaught_error

_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.

# Closed after the script's own exit handlers, which may still use the default group.
after_the_script = contextlib.ExitStack()
_installed = False


def install() -> Callable[[], None]:
    """Return what must run at exit. The hooks that earlier releases have enabled call this too."""
    global _installed
    if not _installed:
        _installed = True
        wrapt.register_post_import_hook(_patch_package, "torch.distributed")
        wrapt.register_post_import_hook(_import_rllib_adapter, "ray.rllib")
        for package in set(_LIGHTNING_PACKAGES) - sys.modules.keys():  # Else it is half-way.
            wrapt.register_post_import_hook(_import_lightning_adapter, package)
        if _is_watched_rank():
            wrapt.register_post_import_hook(idle_gpus.check_at_first_step, "torch.optim.optimizer")
    return _at_exit


def is_serving() -> bool:
    """Whether this process has opted in, by `anyreduce run` or `anyreduce enable`."""
    return _installed


def _patch_package(dist: ModuleType) -> None:
    if dist.is_available():
        c10d = dist.distributed_c10d
        patch(c10d, "_new_process_group_helper")(_open_group)
        give_nccl_a_default_timeout(c10d)
        mend_stores(dist)
        explain_missing_launcher(sys.modules["torch.distributed.rendezvous"])
    else:
        from anyreduce._intercept.one_process import add_missing_names  # Few builds need it.

        add_missing_names(dist)
    answer_callers(dist)


def _open_group(*args: Any, **kwargs: Any) -> Any:
    groups = importlib.import_module("anyreduce._intercept.groups")  # torch is whole by now.
    return groups.open_group(*args, **kwargs)


def _import_lightning_adapter(package: ModuleType) -> None:
    """Register the strategies' names, unless another of the packages is importing this one."""
    if not any(map(is_being_imported, set(_LIGHTNING_PACKAGES) - {package.__name__})):
        with contextlib.suppress(DependencyError):  # Only asking for a strategy is an error.
            importlib.import_module("anyreduce_lightning")


def _import_rllib_adapter(rllib: ModuleType) -> None:
    try:
        importlib.import_module("anyreduce_rllib")
    except DependencyError as error:
        print_to_stderr(f"anyreduce: RLlib is not served, and runs as stock. {error}")


def _is_watched_rank() -> bool:
    return os.environ.keys() >= {idle_gpus.GPUS_VARIABLE, EXITS_VARIABLE, "RANK", "WORLD_SIZE"}


def _at_exit() -> None:
    if _is_watched_rank() and "torch" in sys.modules:
        idle_gpus.report_use()
    explain_answer(uncaught_error())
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
