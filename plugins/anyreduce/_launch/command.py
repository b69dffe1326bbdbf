"""Turns what follows `anyreduce run` into a command: a Python script's, or any other program's."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from anyreduce._errors import OptionError

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz", ".zip")
_BATCH_SUFFIXES = (".bat", ".cmd")
_SHELLS = {".sh": "bash", ".ps1": "powershell -File"}
_SPECIAL_TO_CMD = re.compile(r"[\s&|<>^()]|^$")


def is_python_script(name: str) -> bool:
    """Whether `name` is a file or a folder for this Python to run."""
    path = Path(name)
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not path.exists() or path.suffix.lower() in (*_BATCH_SUFFIXES, *_SHELLS):
        return False
    if path.suffix.lower() in _PYTHON_SUFFIXES or not path.is_file():  # A pipe can be read once.
        return True
    with path.open("rb") as file:
        head = file.read(256)
    return b"python" in head.partition(b"\n")[0] if head.startswith(b"#!") else b"\0" not in head


def find_program(name: str) -> str:
    """Look where the shell would, and then in this environment, which may not be activated."""
    own = os.pathsep.join([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
    shell = _SHELLS.get(Path(name).suffix.lower())
    found = shutil.which(name) or shutil.which(name, path=own) or shutil.which(f"./{name}")
    if found and not (shell and sys.platform == "win32"):
        return os.path.abspath(found)
    if os.path.isfile(name):
        fix = f"use `anyreduce run {shell} {name}`" if shell else "name the program that runs it"
        raise OptionError(f"{name} is neither a Python script nor an executable, so {fix}.")
    raise OptionError(f"There is no file {name}, nor such a command on PATH. For a module, use -m.")


def cannot_start(command: Sequence[str], error: OSError) -> OptionError:
    return OptionError(
        f"Cannot start {command[0]}: {error.strerror}.\nIf it is a script, check its #! line and "
        "its line endings, or name the program that runs it."
    )


def for_popen(command: Sequence[str]) -> str | Sequence[str]:
    """Quote for cmd.exe where that runs the program. subprocess would leave a&b as two commands."""
    if sys.platform != "win32" or not command[0].lower().endswith(_BATCH_SUFFIXES):
        return command
    words = (word.replace('"', '""') for word in command)
    return " ".join(f'"{w}"' if _SPECIAL_TO_CMD.search(w) or '"' in w else w for w in words)
