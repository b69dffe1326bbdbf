"""Importing this registers `strategy="anyreduce"` and our other strategies with Trainer and Fabric.

It imports none of Lightning's packages. Each is adapted when the program imports it.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from anyreduce_lightning import _legacy  # noqa: F401
from anyreduce_lightning._discovery import adapt_on_import as _adapt_on_import

if _TYPE_CHECKING:
    from anyreduce_lightning._pytorch import (
        AnyReduceFSDPStrategy,
        AnyReduceModelParallelStrategy,
        AnyReduceSplitStrategy,
        AnyReduceStrategy,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from anyreduce_lightning import _pytorch

        return getattr(_pytorch, name)


_adapt_on_import()

__all__ = [
    "AnyReduceFSDPStrategy",
    "AnyReduceModelParallelStrategy",
    "AnyReduceSplitStrategy",
    "AnyReduceStrategy",
]
