"""What a launcher and its ranks tell each other: who will never join, and whether any has."""

import contextlib
import os
from pathlib import Path

EXITS_VARIABLE = "ANYREDUCE_EXITS"  # Names the job's private folder.


def note_exit(folder: str | Path, rank: int) -> None:
    with contextlib.suppress(OSError):
        Path(folder, f"exited-{rank}").touch()


def has_exited(rank: int) -> bool:
    folder = os.environ.get(EXITS_VARIABLE)
    return bool(folder and os.path.exists(os.path.join(folder, f"exited-{rank}")))


def note_joining() -> None:
    if folder := os.environ.get(EXITS_VARIABLE):
        with contextlib.suppress(OSError):
            Path(folder, "joined").touch()


def have_joined(folder: str) -> bool:
    """Whether any process of the job has begun to open a group of several."""
    return Path(folder, "joined").exists()
