"""Keeps the start-up hook on the PYTHONPATH of every process in a job of `anyreduce run`."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyreduce._patch import Stock, patch
from anyreduce._process.job import JOB_VARIABLE

_SITE = str(Path(__file__).with_name("site"))


def variables_to_install(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return what to add to `environment`, so that a new Python starts the hook."""
    path = os.fsdecode(environment.get("PYTHONPATH", ""))
    if _SITE in path.split(os.pathsep):
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [_SITE, path]))}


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
