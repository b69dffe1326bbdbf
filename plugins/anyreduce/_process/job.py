"""A job's private folder, in which a launcher and its ranks leave marks and records.

Jobs nest, as when a served script calls launch(). So each use has a variable that names the folder
of the nearest launcher that serves it.
"""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

JOB_VARIABLE = "ANYREDUCE_JOB"  # Of `anyreduce run`. It marks every process of the job.
EXITS_VARIABLE = "ANYREDUCE_EXITS"  # Of the launcher that has started these ranks.
STATS_VARIABLE = "ANYREDUCE_STATS_FOLDER"  # Of `anyreduce run --stats`.

# A process has begun to open a group of several. A rank has ended with no error. A rank's error may
# only follow from another's.
JOINED, EXITED, SECONDARY = "joined", "exited", "secondary"

Record = TypeVar("Record")


@dataclass
class RankStats:
    """Times are in seconds. `elapsed` runs from the first collective to the end of the last."""

    rank: int
    device: str = "cpu"
    calls: int = 0
    elapsed: float = 0.0
    transferring: float = 0.0
    waiting: float = 0.0


def mark(folder: str | Path | None, what: str, rank: object = "") -> None:
    if folder:
        with contextlib.suppress(OSError):  # The launcher, and so the folder, may be gone.
            Path(folder, f"{what}-{rank}").touch()


def is_marked(folder: str | None, what: str, rank: object = "") -> bool:
    return bool(folder and os.path.exists(os.path.join(folder, f"{what}-{rank}")))


def note_joining() -> None:
    mark(os.environ.get(EXITS_VARIABLE), JOINED)


def has_exited(rank: int) -> bool:
    return is_marked(os.environ.get(EXITS_VARIABLE), EXITED, rank)


def save_record(folder: str, rank: int, record: object) -> None:
    """Write a dataclass whole, over this rank's last one of that class."""
    draft = Path(folder, f"{type(record).__name__}-{os.getpid()}-{rank}")
    with contextlib.suppress(OSError):
        draft.write_text(json.dumps(vars(record)))
        draft.replace(draft.with_suffix(".json"))


def load_records(folder: str, kind: type[Record]) -> list[Record]:
    files = Path(folder).glob(f"{kind.__name__}-*.json")
    return [kind(**json.loads(file.read_text())) for file in files]
