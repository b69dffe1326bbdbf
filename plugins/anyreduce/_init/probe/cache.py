"""Runs a probe from all ranks at once, through a cache of each user's. A faulty entry is a miss."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import msgspec
import platformdirs
import psutil

from anyreduce._backends.registry import BackendSpec
from anyreduce._devices.nvml import installed
from anyreduce._facts import RankFacts
from anyreduce._init.probe.runner import ProbeResult, probe_timeout, run_probe
from anyreduce._rendezvous.rendezvous import Rendezvous

FAILURE_LIFETIME = 3600.0
_LONGEST_ENTRY = 1 << 16
_SETTINGS = (
    *("NCCL_", "TORCH_NCCL_", "TORCH_DIST", "GLOO_", "USE_LIBUV", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CUDA_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "RCCL_", "HIP_", "HSA_", "ROCR_"),
)


@dataclasses.dataclass
class _Entry:
    failure: str | None
    time: float


class Probe:
    """All ranks get the same result."""

    def __init__(
        self, spec: BackendSpec, ranks: Sequence[RankFacts], rendezvous: Rendezvous
    ) -> None:
        self._spec, self._ranks, self._rendezvous = spec, ranks, rendezvous
        settings = rendezvous.gather_results(lambda: (probe_timeout(ranks), fingerprint()))
        self._timeout: float = max(timeout for timeout, _ in settings)
        # Hosts can share several networks, of which a firewall closes one.
        addresses = rendezvous.gather(rendezvous.agree_on_own_address())
        facts = [dataclasses.asdict(rank) for rank in ranks]
        self._key = digest(spec.name, facts, settings, addresses)

    def result(self) -> ProbeResult:
        """Return the cached result if every rank has the same one, and otherwise a fresh one."""
        own = recall(self._key)
        answers = self._rendezvous.gather(own and [own.failure, str(folder())])
        if own and all(answer and answer[0] == own.failure for answer in answers):
            remembered = f" (remembered for an hour; delete {answers[0][1]} to try again now)"
            return ProbeResult(own.failure and own.failure + remembered)
        from anyreduce._devices.discovery import this_machine  # It imports torch.

        same_gpus = this_machine().variables_in_force()
        result = run_probe(self._spec, self._ranks, self._timeout, self._rendezvous, same_gpus)
        if result.conclusive:
            remember(self._key, result)
        return result

    def forget(self) -> None:
        forget(self._key)


def folder() -> Path:
    chosen = os.environ.get("ANYREDUCE_CACHE_DIR", "").strip()
    return Path(chosen or platformdirs.user_cache_dir("anyreduce", appauthor=False)) / "probes"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint() -> str:
    """Return a digest of everything on this host that can cure or break a backend."""
    import torch  # Not at the top: doctor uses this module, and never imports torch itself.

    nccl_wheel = f"nvidia-nccl-cu{(torch.version.cuda or '')[:2]}"
    return digest(
        torch.__version__,
        torch.__file__,
        installed(),
        # NCCL has a wheel of its own, and to upgrade that is a common cure.
        list(map(installed_version, ("anyreduce", nccl_wheel))),
        list(map(_contents, ("/etc/nccl.conf", "~/.nccl.conf", os.getenv("NCCL_CONF_FILE", "")))),
        psutil.Process().rlimit(psutil.RLIMIT_MEMLOCK) if psutil.LINUX else None,
        {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
        psutil.boot_time() // 60,  # Windows reports it with a jitter of a second.
        dev_shm_bytes(),
    )


def dev_shm_bytes() -> int | None:
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").total if sys.platform == "linux" else None
    return None


def recall(key: str) -> ProbeResult | None:
    try:
        with _path(key).open("rb") as file:
            entry = msgspec.json.decode(file.read(_LONGEST_ENTRY), type=_Entry)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    is_fresh = 0 <= time.time() - entry.time < FAILURE_LIFETIME
    return (
        ProbeResult(entry.failure)
        if entry.failure is None or (entry.failure and is_fresh)
        else None
    )


def remember(key: str, result: ProbeResult) -> None:
    # Ranks store a key at the same moment, so each writes a file of its own and renames it.
    draft = _path(f"{key}-{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(vars(_Entry(result.failure, time.time()))))
        draft.replace(_path(key))
    forget(draft.stem)  # Windows does not replace a file that another process has open.


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        _path(key).unlink()


def forget_all() -> None:
    with contextlib.suppress(OSError):
        for entry in folder().glob("*.json"):
            forget(entry.stem)


def installed_version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _contents(path: str) -> str | None:
    with contextlib.suppress(OSError):
        return Path(os.path.expanduser(path)).read_bytes().hex()
    return None


def _path(key: str) -> Path:
    return folder() / f"{key}.json"
