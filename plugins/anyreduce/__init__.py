"""Put the GPUs of this machine to work, over whichever collective backend really works on it."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from anyreduce import _legacy  # noqa: F401 (before pickle asks for an old module)
from anyreduce._errors import (
    AnyReduceError,
    BackendError,
    CollectiveError,
    OptionError,
    PlacementError,
)

if _TYPE_CHECKING:
    from anyreduce._group import Group
    from anyreduce._init.api import init
    from anyreduce._launch.api import launch
    from anyreduce._plan import Plan
    from anyreduce._split.api import split
else:
    # Imported when first used, so that `anyreduce doctor` runs where torch cannot be imported.
    _HOMES = {
        "Group": "_group",
        "Plan": "_plan",
        "init": "_init.api",
        "launch": "_launch.api",
        "split": "_split.api",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_importlib.import_module(f"anyreduce.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


__all__ = [
    "AnyReduceError",
    "BackendError",
    "CollectiveError",
    "Group",
    "OptionError",
    "PlacementError",
    "Plan",
    "init",
    "launch",
    "split",
]
