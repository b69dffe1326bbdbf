"""The old names that stored pickles hold. Nothing else may use them."""

import pkgutil
import sys
from types import ModuleType


class OldModule(ModuleType):
    """Stands under the name of a module that has gone, so that pickle finds what it held.

    Each keyword is one of its names, with today's object or its path as "module:name". A path is
    imported only when a pickle asks for it.
    """

    def __init__(self, name: str, /, **members: object) -> None:
        super().__init__(name)
        self._members, self.__path__ = members, []
        sys.modules[name] = self

    def __getattr__(self, name: str) -> object:
        if (found := self._members.get(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(found) if isinstance(found, str) else found


class Membership:
    """A Group of one held this in release 0.1.0. Group.__setstate__ discards it."""


OldModule("anyreduce._startup", init="anyreduce:init")
OldModule("anyreduce._membership", Membership=Membership)
_SINGLE_RANK = "anyreduce._backends.interface:SingleRank"
OldModule("anyreduce._backends.base", SingleRank=_SINGLE_RANK, Alone=_SINGLE_RANK)
# What a script saved in release 0.2.0, where torch had no torch.distributed.
_OLD, _NEW = "anyreduce._intercept.one_process", "anyreduce._intercept.no_distributed"
OldModule(_OLD)
OldModule(f"{_OLD}.groups", ProcessGroup=f"{_NEW}.groups:ProcessGroup")
OldModule(f"{_OLD}.collectives", ReduceOp=f"{_NEW}.collectives:ReduceOp")
