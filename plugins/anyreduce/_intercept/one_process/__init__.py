"""torch.distributed for one process, on a torch that was built without it.

It is installed in the middle of `import torch`, so none of its modules imports torch at the top.
"""

from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._intercept.one_process import collectives, ddp, groups
from anyreduce._patch import replace

_NAMES = {name: getattr(groups, name) for name in groups.__all__} | collectives.NAMES


def add_missing_names(dist: ModuleType) -> None:
    replace(dist, "__getattr__", _look_up, must_exist=False)
    replace(dist, "ProcessGroup", groups.ProcessGroup)
    replace(dist, "__path__", [str(Path(__file__).with_name("launchers")), *dist.__path__])
    wrapt.register_post_import_hook(ddp.install, "torch.nn.parallel.distributed")


def _look_up(name: str) -> Any:
    """Return ours, or raise AttributeError, so that hasattr() goes on saying no."""
    if name == "is_initialized" and groups.has_other_ranks():
        raise AttributeError(groups.UNREACHABLE_RANKS)
    if name not in _NAMES:
        raise AttributeError(
            f"torch.distributed has no attribute {name!r}. This torch was built without "
            "torch.distributed, and anyreduce stands in only for the queries, a group of one, its "
            "collectives, DistributedSampler and DistributedDataParallel.\n"
            f"Turn off the feature that uses {name}, or install a torch that has torch.distributed."
        )
    return _NAMES[name]
