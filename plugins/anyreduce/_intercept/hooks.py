"""Installs the wrappers as each Python process of a job starts. It imports no torch."""

import atexit
import contextlib
import functools
import importlib
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from anyreduce._errors import BackendError
from anyreduce._launch.job import JOB_VARIABLE, secondary_marker
from anyreduce._patch import patch, replace
from anyreduce._process.first_cause import is_secondary
from anyreduce._process.shutdown import uncaught_error

_WRAPPED = {
    "torch.distributed.distributed_c10d": ("init_process_group", "new_group", "get_backend"),
    "torch.distributed.rendezvous": ("rendezvous",),
}
_GLOO_LOST_PEER = re.compile(r"gloo.*(by peer|Broken pipe)")  # In a plain RuntimeError.
_NO_DISTRIBUTED = (
    "This torch was built without torch.distributed, so a script that uses it cannot run "
    "unedited.\nReplace init_process_group() with `group = anyreduce.init()`, and "
    "DistributedDataParallel(model) with `group.wrap(model)`."
)

# Closed after the script's own exit handlers, which may still use the default group.
after_the_script = contextlib.ExitStack()


def variables_to_install() -> dict[str, str]:
    """Return the variables under which a new Python calls `install` as it starts."""
    path = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def install() -> None:
    # Each hook runs before torch.distributed, or anything else, takes names from its module.
    for module in _WRAPPED:
        wrapt.register_post_import_hook(_patch_module, module)
    wrapt.register_post_import_hook(_explain_absence, "torch.distributed")
    atexit.register(after_the_script.close)
    if JOB_VARIABLE in os.environ and "RANK" in os.environ:
        marker = secondary_marker(os.environ[JOB_VARIABLE], os.environ["RANK"])
        atexit.register(_mark_secondary_failure, marker)


def _patch_module(module: ModuleType) -> None:
    for name in _WRAPPED[module.__name__]:
        patch(module, name)(functools.partial(_call_wrapper, name))


def _call_wrapper(name: str, /, *args: Any, **kwargs: Any) -> Any:
    wrappers = importlib.import_module("anyreduce._intercept.wrappers")  # torch is whole by now.
    return getattr(wrappers, name)(*args, **kwargs)


def _explain_absence(dist: ModuleType) -> None:
    def init_process_group(*args: object, **kwargs: object) -> NoReturn:
        raise BackendError(_NO_DISTRIBUTED)

    def missing(name: str) -> NoReturn:  # hasattr() must go on saying no.
        raise AttributeError(f"torch.distributed has no attribute {name!r}. {_NO_DISTRIBUTED}")

    if not dist.is_available():
        replace(dist, "init_process_group", init_process_group, must_exist=False)
        replace(dist, "__getattr__", missing, must_exist=False)


def _mark_secondary_failure(marker: Path) -> None:
    """Leave `marker` if this rank has only lost a peer, over our backends or over torch's."""
    error = uncaught_error()
    from_torch = any(kind.__name__ == "DistError" for kind in type(error).__mro__)
    from_gloo = isinstance(error, RuntimeError) and _GLOO_LOST_PEER.search(str(error))
    if is_secondary(error) or from_torch or from_gloo:
        with contextlib.suppress(OSError):
            marker.touch()
