"""Installs the wrappers, each as its module is imported. It imports no torch."""

import contextlib
import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._devices import spills
from anyreduce._errors import DependencyError
from anyreduce._intercept import direct_copies, idle_gpus, notebooks, stores
from anyreduce._intercept.availability import answer_callers, explain_answer
from anyreduce._intercept.callers import is_being_imported
from anyreduce._log import print_to_stderr
from anyreduce._patch import Stock, replace
from anyreduce._process import serving
from anyreduce._process.job import EXITS_VARIABLE, JOB_VARIABLE, SECONDARY, mark
from anyreduce._process.shutdown import uncaught_error
from anyreduce._process.supervisor import is_secondary
from anyreduce._table import install_on_import
from anyreduce._torch.table import BETWEEN_GPUS, DATA_PARALLEL, SERVED, SERVED_LAUNCHER
from anyreduce._versions import ADAPTERS

_LIGHTNING_PACKAGES = {*ADAPTERS["lightning"], "lightning_fabric"}
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.


def install() -> Callable[[], None]:
    """Return what must run at exit. The hooks that earlier releases have enabled call this too."""
    if not serving.has_hooks:
        serving.has_hooks = True
        wrapt.register_post_import_hook(_patch_package, "torch.distributed")
        wrapt.register_post_import_hook(_import_rllib_adapter, "ray.rllib")
        wrapt.register_post_import_hook(_watch_optimizers, "torch.optim")
        install_on_import(DATA_PARALLEL, {"DataParallel.__init__": _init_data_parallel})
        install_on_import(BETWEEN_GPUS, direct_copies.HANDLERS)
        for package in _LIGHTNING_PACKAGES - sys.modules.keys():  # Else it is half-way.
            wrapt.register_post_import_hook(_import_lightning_adapter, package)
    return _at_exit


def _patch_package(dist: ModuleType) -> None:
    if dist.is_available():
        install_on_import(SERVED, {"_new_process_group_helper": _open_group, **stores.HANDLERS})
        install_on_import(SERVED_LAUNCHER, {"launch_agent": notebooks.launch_agent})
        if (c10d := dist.distributed_c10d).default_pg_nccl_timeout is None:
            replace(c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout)
    else:
        from anyreduce._intercept.no_distributed import add_missing_names

        add_missing_names(dist)
    answer_callers(dist)


def _open_group(*args: Any, **kwargs: Any) -> Any:
    from anyreduce._intercept.groups import open_group  # torch is whole by now.

    return open_group(*args, **kwargs)


def _init_data_parallel(stock: Stock, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    stock(wrapper, *args, **kwargs)
    if len(wrapper.device_ids) > 1 and wrapper.src_device_obj.type == "cuda":
        from anyreduce._intercept.data_parallel import advise

        advise(len(wrapper.device_ids))
        idle_gpus.note_data_parallel()


def _watch_optimizers(optim: ModuleType) -> None:
    spills.watch_for_spills()
    if _is_watched_rank():
        idle_gpus.check_at_first_step()


def _import_lightning_adapter(package: ModuleType) -> None:
    """Register the strategies' names, unless another of the packages is importing this one."""
    if not any(map(is_being_imported, _LIGHTNING_PACKAGES - {package.__name__})):
        with contextlib.suppress(DependencyError):  # Only asking for a strategy is an error.
            importlib.import_module("anyreduce_lightning")


def _import_rllib_adapter(rllib: ModuleType) -> None:
    try:
        importlib.import_module("anyreduce_rllib")
    except DependencyError as error:
        print_to_stderr(f"anyreduce: RLlib is not served, and runs as stock. {error}")


def _is_watched_rank() -> bool:
    return os.environ.keys() >= {idle_gpus.GPUS_VARIABLE, EXITS_VARIABLE, "RANK", "WORLD_SIZE"}


@functools.cache  # A rank of launch() can have two hooks.
def _at_exit() -> None:
    if _is_watched_rank() and "torch" in sys.modules:
        idle_gpus.report_use()
    if "torch.optim" in sys.modules:  # torch is whole. This is for a program with no optimizer.
        spills.warn_if_spilled()
    explain_answer(uncaught_error())
    if "RANK" in os.environ and _has_only_lost_a_peer(uncaught_error()):
        mark(os.environ.get(JOB_VARIABLE), SECONDARY, os.environ["RANK"])
    serving.after_the_script.close()


def _has_only_lost_a_peer(error: BaseException | None) -> bool:
    from_torch = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
    from_gloo = isinstance(error, RuntimeError) and _GLOO_LOST_PEER.search(str(error))
    return is_secondary(error) or from_torch or bool(from_gloo)
