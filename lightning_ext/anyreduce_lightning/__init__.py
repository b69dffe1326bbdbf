"""Importing this registers `Trainer(strategy="anyreduce")`."""

from anyreduce._versions import LIGHTNING as _LIGHTNING

with _LIGHTNING.adapting(extra="lightning"):
    from anyreduce_lightning._registration import register as _register
    from anyreduce_lightning._strategy import AnyReduceStrategy

    _register()

__all__ = ["AnyReduceStrategy"]
