"""What the launcher and the processes of its job both know."""

import contextlib
from pathlib import Path

# Names the job's private folder, and so marks every process that belongs to the job.
JOB_VARIABLE = "ANYREDUCE_JOB"

# Closed after the script's own exit handlers, which may still use the default group.
after_the_script = contextlib.ExitStack()


def follower_mark(folder: Path, rank: int | str) -> Path:
    """Left by a rank whose error may only follow from another rank's."""
    return folder / f"follower-{rank}"
