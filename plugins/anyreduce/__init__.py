"""Put the GPUs of this machine to work, over whichever collective backend really works on it."""

from anyreduce._errors import (
    AnyReduceError,
    BackendError,
    CollectiveError,
    OptionError,
    PlacementError,
)
from anyreduce._group import Group
from anyreduce._plan import Plan
from anyreduce._startup import init

__all__ = [
    "AnyReduceError",
    "BackendError",
    "CollectiveError",
    "Group",
    "OptionError",
    "PlacementError",
    "Plan",
    "init",
]
