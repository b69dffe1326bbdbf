"""What each rank tells `anyreduce run --stats`, in a file of the job's folder."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

STATS_VARIABLE = "ANYREDUCE_STATS_FOLDER"


@dataclass
class RankStats:
    """Times are in seconds. `elapsed` runs from the first collective to the end of the last."""

    rank: int
    device: str = "cpu"
    calls: int = 0
    elapsed: float = 0.0
    transferring: float = 0.0
    waiting: float = 0.0


def save(stats: RankStats, folder: str) -> None:
    partial = Path(folder, f"stats-{os.getpid()}-{stats.rank}.partial")
    with contextlib.suppress(OSError):  # The launcher, and so the folder, may be gone.
        partial.write_bytes(msgspec.json.encode(stats))
        partial.replace(partial.with_suffix(".json"))


def load_all(folder: str) -> list[RankStats]:
    files = Path(folder).glob("stats-*.json")
    found = (msgspec.json.decode(file.read_bytes(), type=RankStats) for file in files)
    return sorted(found, key=lambda stats: stats.rank)
