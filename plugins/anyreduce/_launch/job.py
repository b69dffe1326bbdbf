"""What `anyreduce run` shares with the processes of its job."""

from pathlib import Path

# Names the job's private folder, and so marks every process that belongs to the job.
JOB_VARIABLE = "ANYREDUCE_JOB"


def secondary_marker(folder: str, rank: int | str) -> Path:
    """Return the file that a rank leaves if its error may only follow from another rank's."""
    return Path(folder, f"secondary-{rank}")
