"""Gets the start-up hook into the Python processes of a job of `anyreduce run`."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyreduce._intercept.site import _anyreduce_hook
from anyreduce._launch.job import JOB_VARIABLE
from anyreduce._patch import Stock, patch

HOOK_FILE = Path(_anyreduce_hook.__file__)
_SITE = str(HOOK_FILE.parent)
_IS_STARTED = (
    f"import sys; sys.exit(not getattr(sys.modules.get({HOOK_FILE.stem!r}), 'started', 0))"
)


def variables_to_install(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return what to add to `environment`, so that a new Python starts the hook."""
    path = os.fsdecode(environment.get("PYTHONPATH", ""))
    if _SITE in path.split(os.pathsep):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [_SITE, path]))}


def starts_hook(environment: Mapping[str, str]) -> bool:
    """Find out by trial whether a new process of this Python starts the hook."""
    variables = {**environment, _anyreduce_hook.DISABLE_VARIABLE: ""}
    trial = subprocess.run([sys.executable, "-c", _IS_STARTED], env=variables, capture_output=True)
    return trial.returncode == 0


def pass_on_to_children() -> None:
    """Put the hook back on PYTHONPATH, where this process gives a child another one."""

    @patch(subprocess.Popen, "__init__")
    def init(stock: Stock, *args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        environment = os.environ if given is None else given
        # A child that is kept out of the job, by an environment made from scratch, stays out.
        if JOB_VARIABLE in environment and (added := variables_to_install(environment)):
            kwargs["env"] = {**environment, **added}
        stock(*args, **kwargs)
