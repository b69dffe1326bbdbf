"""torch.distributed for one process, on a torch that was built without it.

It is installed in the middle of `import torch`, so none of its modules imports torch at the top.
"""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from anyreduce._intercept.availability import has_other_ranks
from anyreduce._intercept.callers import module_of, outside_importlib
from anyreduce._intercept.no_distributed import collectives, ddp, groups, placeholders
from anyreduce._patch import replace

_NAMES = collectives.NAMES | {
    name: each
    for name, each in vars(groups).items()
    if getattr(each, "__module__", None) == groups.__name__ and not name.startswith("require_")
}


def add_missing_names(dist: ModuleType) -> None:
    _complete(dist)
    replace(dist, "ProcessGroup", groups.ProcessGroup)
    replace(dist, "__path__", [str(Path(__file__).with_name("launchers")), *dist.__path__])
    sys.meta_path.insert(0, placeholders.SubmoduleFinder(_complete))
    wrapt.register_post_import_hook(ddp.install, "torch.nn.parallel.distributed")
    wrapt.register_post_import_hook(_complete_operators, "torch._ops")


def _complete_operators(module: ModuleType) -> None:
    """Libraries such as torchao name these operators as they are imported, to support FSDP."""
    for namespace in ("c10d", "c10d_functional", "_c10d_functional", "_dtensor", "symm_mem"):
        _complete(getattr(module.ops, namespace))


def _complete(module: ModuleType) -> None:
    is_served = module.__name__ in ("torch.distributed", "torch.distributed.distributed_c10d")

    def look_up(name: str) -> Any:
        if name == "is_initialized" and has_other_ranks():  # So that hasattr() says no.
            raise AttributeError(groups.UNREACHABLE_RANKS)
        frame = outside_importlib(sys._getframe(1))
        # torch's own submodules must fail as they do without us, since torch counts on that.
        if is_served and name in _NAMES and not module_of(frame).startswith("torch.distributed"):
            return _NAMES[name]
        return placeholders.look_up(module, name, frame)

    replace(module, "__getattr__", look_up, must_exist=False)
