"""Describes the system and its GPUs without torch. The driver's own tools ignore masks."""

import csv
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

from anyreduce._cli.doctor.findings import Driver, DriverGpu, System
from anyreduce._init.probe.cache import dev_shm_bytes
from anyreduce._process.child import ChildProcess

_CONTAINER_FILES = {"/.dockerenv": "Docker", "/run/.containerenv": "Podman"}
_CONTAINER_VARIABLES = {
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "APPTAINER_CONTAINER": "Apptainer",
    "SINGULARITY_CONTAINER": "Singularity",
}
_CONTAINER_CGROUPS = {"kubepods": "Kubernetes", "docker": "Docker", "lxc": "LXC"}
# Where WSL and ROCm put the tools, which is often not on PATH.
_MORE_FOLDERS = ("/usr/lib/wsl/lib", "/opt/rocm/bin")
_NVIDIA_QUERY = ("--query-gpu=index,uuid,driver_version,name", "--format=csv,noheader")
_LINK_FIELDS = "index,pcie.link.gen.max,pcie.link.width.current,driver_model.current"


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


def ask_driver(system: System, timeout: float) -> Driver | None:
    """Return what the driver reports, or None where there is no sign of one."""
    if system.jetson:  # It has one GPU, and nvidia-smi only since JetPack 6.
        return Driver("NVIDIA", gpus=(DriverGpu("0", system.jetson),))
    tools = {"nvidia-smi": _ask_nvidia, "rocm-smi": _ask_amd}
    found = ((_find_tool(name), ask) for name, ask in tools.items())
    drivers = [ask(tool, timeout) for tool, ask in found if tool]
    return max(drivers, key=lambda driver: bool(driver.gpus), default=None)


def ask_for_links(timeout: float) -> dict[str | None, dict[str, Any]]:
    """Return the fields of a Card that nvidia-smi knows, by its number for the GPU."""
    query = f"--query-gpu={_LINK_FIELDS}", _NVIDIA_QUERY[1]
    lines = _run([tool, *query], timeout)[0] if (tool := _find_tool("nvidia-smi")) else []
    # For what it does not know, it prints "[N/A]" or the like.
    pattern = r"(\d+), (?:(\d+)|[^,]*), (?:(\d+)|[^,]*), (?:([A-Z]{3,})|.*)"
    rows = (match.groups() for line in lines if (match := re.fullmatch(pattern, line)))
    return {
        gpu: {
            "pcie_generation": gen and int(gen),
            "pcie_lanes": lanes and int(lanes),
            "driver_model": model,
        }
        for gpu, gen, lanes, model in rows
    }


def _find_tool(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *_MORE_FOLDERS]))


def _ask_nvidia(tool: str, timeout: float) -> Driver:
    lines, failure = _run([tool, *_NVIDIA_QUERY], timeout)
    rows = [match for line in lines if (match := re.fullmatch(r"(\d+), (.*?), (.*?), (.*)", line))]
    remarks = " ".join(line for line in lines if not line[0].isdigit())[:300]
    error = None
    if failure and "No devices were found" not in remarks:
        error = f"nvidia-smi {failure}{f': {remarks}' if remarks else ''}"
    gpus = tuple(DriverGpu(id=row[1], name=row[4], uuid=row[2]) for row in rows)
    return Driver("NVIDIA", rows[0][3] if rows else None, gpus, error)


def _ask_amd(tool: str, timeout: float) -> Driver:
    lines, failure = _run([tool, "--showproductname", "--csv"], timeout)
    rows = csv.reader(line for line in lines if re.match(r"card\d+,", line))
    gpus = tuple(DriverGpu(id=row[0].removeprefix("card"), name=row[1]) for row in rows)
    return Driver("AMD", gpus=gpus, error=failure and f"rocm-smi {failure}")


def _run(command: list[str], timeout: float) -> tuple[list[str], str | None]:
    try:
        child = ChildProcess(command, output="capture")
    except OSError as error:
        return [], f"could not be started ({error.strerror})"
    return child.lines, child.finish(timeout)
