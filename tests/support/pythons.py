"""Other Python environments, made in a moment out of this one."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import anyreduce
from tests.support.processes import ROOT

_PATH = [str(Path(anyreduce.__file__).parents[1]), *filter(None, sys.path)]
# pip may use only what is here. For pip, "0" switches build isolation off.
OFFLINE_PIP = {"PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0, "PYTHONIOENCODING": "utf-8"}
_SOURCE = "pyproject.toml", "README.md", "plugins", "rllib_ext", "lightning_ext", "tools"


def copy_the_source(folder):
    for name in _SOURCE:
        (shutil.copy if "." in name else shutil.copytree)(ROOT / name, folder / name)


def site_packages(prefix):
    scheme = "nt" if sys.platform == "win32" else "posix_prefix"
    return Path(sysconfig.get_path("purelib", scheme, {"base": str(prefix)}))


def virtual_environment(folder, packages=True):
    """With `packages`, it sees those of this one for as long as it has packages.pth."""
    venv.create(folder, symlinks=sys.platform != "win32")
    if packages:
        (site_packages(folder) / "packages.pth").write_text("\n".join(_PATH))
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def embedded_python(folder, *more, with_site=True):
    """A ._pth file fixes its path, so it ignores PYTHONPATH."""
    if sys.platform == "win32":
        home = Path(sys.base_prefix)
        for file in [home / "python.exe", *home.glob("*.dll"), *home.glob("Library/bin/*.dll")]:
            shutil.copy(file, folder)
    elif sys.platform == "linux" and sys.version_info >= (3, 11):
        (folder / "python").symlink_to(Path(sys.executable).resolve())
    else:
        pytest.skip("this Python reads no ._pth file")
    lines = [*_PATH, *map(str, more), *(["import site"] if with_site else [])]
    (folder / "python._pth").write_text("\n".join(lines) + "\n", "utf-8")
    return folder / ("python.exe" if sys.platform == "win32" else "python")
