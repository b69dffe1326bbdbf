"""`anyreduce enable` and `disable`: the start-up hook, in the site-packages of one environment."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from anyreduce._devices.nvml import installed
from anyreduce._errors import AnyReduceError
from anyreduce._intercept.site import _anyreduce_hook
from anyreduce._process.child import ChildProcess, module_command

State = Literal["on", "off", "overridden"]
_HOOK_FILE = Path(_anyreduce_hook.__file__)
_IS_STARTED = (
    f"import sys; sys.exit(not getattr(sys.modules.get({_HOOK_FILE.stem!r}), 'started', 0))"
)
_PTH_LINE = f"import {_HOOK_FILE.stem}; {_HOOK_FILE.stem}.start()\n"


def enable() -> Path:
    """Install the hook, check that a new Python starts it, and return its .pth file."""
    pth = _pth_file()
    try:
        pth.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_HOOK_FILE, pth.with_suffix(".py"))  # First, since the other imports it.
        pth.write_text(_PTH_LINE, "ascii")
    except OSError as error:
        raise _refusal(error) from error
    if not starts_hook({**os.environ, "PYTHONPATH": ""}):
        disable()
        raise AnyReduceError(
            f"{sys.executable} does not read the .pth files in {pth.parent}, so nothing was "
            "changed.\nIf it is an embedded Python, add the line `import site` to the ._pth file "
            "beside it, and run this again."
        )
    if installed().uuids:
        ChildProcess(module_command("anyreduce._intercept.gloo_trial"), output="capture").finish(
            120
        )
    return pth


def disable() -> bool:
    """Remove the hook, and return whether it was there."""
    pth = _pth_file()
    was_there, module = pth.exists(), pth.with_suffix(".py")
    bytecode = pth.parent.glob(f"__pycache__/{module.stem}.*.pyc")
    try:
        for file in filter(Path.exists, [pth, module, *bytecode]):
            file.unlink()
    except OSError as error:
        raise _refusal(error) from error
    return was_there


def state() -> State:
    if not _pth_file().exists():
        return "off"
    return "overridden" if _anyreduce_hook.is_disabled() else "on"


def starts_hook(environment: Mapping[str, str]) -> bool:
    """Find out by trial whether a new process of this Python starts the hook."""
    variables = {**environment, _anyreduce_hook.DISABLE_VARIABLE: ""}
    trial = subprocess.run([sys.executable, "-c", _IS_STARTED], env=variables, capture_output=True)
    return trial.returncode == 0


def _pth_file() -> Path:
    folder = Path(sysconfig.get_path("purelib"))
    # Several environments can share the user's folder, so it is only for `pip install --user`.
    users = Path(site.getusersitepackages())
    if sys.prefix == sys.base_prefix and any(users.glob("anyreduce-*.dist-info")):
        folder = users
    return folder / f"{_HOOK_FILE.stem}.pth"


def _refusal(error: OSError) -> AnyReduceError:
    return AnyReduceError(
        f"Cannot change {error.filename or _pth_file()}: {error.strerror}.\n"
        "Run this with the rights that `pip install` needs here, or use `anyreduce run`."
    )
