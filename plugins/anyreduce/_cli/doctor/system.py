"""Detects the operating system, WSL, a container and a Jetson."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

from anyreduce._cli.doctor.findings import System
from anyreduce._init.probe.cache import dev_shm_bytes

_CONTAINER_FILES = {"/.dockerenv": "Docker", "/run/.containerenv": "Podman"}
_CONTAINER_VARIABLES = {
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "APPTAINER_CONTAINER": "Apptainer",
    "SINGULARITY_CONTAINER": "Singularity",
}
_CONTAINER_CGROUPS = {"kubepods": "Kubernetes", "docker": "Docker", "lxc": "LXC"}


def describe_system() -> System:
    kernel = _read("/proc/sys/kernel/osrelease").lower()
    board = _read("/proc/device-tree/model")
    is_jetson = os.path.exists("/etc/nv_tegra_release") or re.search("Jetson|Orin", board)
    return System(
        os=platform.system(),
        release=platform.release(),
        architecture=platform.machine(),
        python=platform.python_version(),
        wsl=(2 if "standard" in kernel else 1) if "microsoft" in kernel else None,
        container=_container(),
        jetson=(board or "Jetson") if is_jetson else None,
        dev_shm_bytes=dev_shm_bytes(),
    )


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _container() -> str | None:
    cgroups = _read("/proc/1/cgroup")
    found = [
        *(name for variable, name in _CONTAINER_VARIABLES.items() if variable in os.environ),
        *(name for path, name in _CONTAINER_FILES.items() if os.path.exists(path)),
        *(name for word, name in _CONTAINER_CGROUPS.items() if word in cgroups),
    ]
    return found[0] if found else None


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip("\0\n ")
    except OSError:
        return ""
