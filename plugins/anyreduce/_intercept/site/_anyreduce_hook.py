"""anyreduce's start-up hook: installs its wrappers when the program first imports a framework.

`anyreduce run` puts this file on PYTHONPATH. `anyreduce enable` copies it into site-packages, and
`anyreduce disable` removes the copy. A copy outlives upgrades and `pip uninstall`, so it relies on
nothing but `hooks.install()`. Every Python runs it, so it imports only what is already loaded or
built in, and keeps to old syntax.
"""

import atexit
import os
import sys

DISABLE_VARIABLE = "ANYREDUCE_DISABLE"
MARKER = "hooked"  # In a job's folder, once some Python of the job has started this hook.

_FRAMEWORKS = ("torch", "ray.rllib", "lightning", "pytorch_lightning", "lightning_fabric")
_job = os.environ.get("ANYREDUCE_JOB")
started = False


class _Finder:
    """Finds nothing of its own. It stays in sys.meta_path, which the caller is iterating over."""

    def __init__(self) -> None:
        self.waiting = True
        self.at_exit = lambda: None

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if not self.waiting or name not in _FRAMEWORKS:
            return None
        self.waiting = False
        try:
            from anyreduce._intercept.hooks import install
        except ImportError as error:
            if _job or not str(error.name).startswith("anyreduce"):  # Else it was uninstalled.
                _explain(error)
            return None
        self.at_exit = install()
        if name == "torch":  # Only its submodules have hooks.
            return None
        from importlib.util import find_spec

        return find_spec(name)  # Again, for the finder that install() has put first.


def _explain(error: ImportError) -> None:
    print(
        f"anyreduce: {sys.executable} is not served, since it cannot import anyreduce ({error}). "
        "Install anyreduce with that Python's pip.",
        file=sys.stderr,
    )


def is_disabled() -> bool:
    value = os.environ.get(DISABLE_VARIABLE, "").strip("\"' ")  # cmd.exe keeps quotes and spaces.
    return value.lower() not in ("", "0", "false", "no", "off")


def start() -> None:
    global started
    if started or (is_disabled() and not _job):
        return
    started, finder = True, _Finder()
    sys.meta_path.insert(0, finder)
    # Now, so that it runs after the program's own handlers, which may still use the default group.
    atexit.register(lambda: finder.at_exit())  # type: ignore[no-untyped-call]
    if _job:
        try:  # noqa: SIM105 (contextlib is not loaded yet)
            os.close(os.open(os.path.join(_job, MARKER), os.O_CREAT | os.O_WRONLY))
        except OSError:  # The folder goes once it has served its purpose.
            pass
