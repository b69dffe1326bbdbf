"""Importing this registers `Trainer(strategy="anyreduce")`."""

from anyreduce_lightning._registration import register as _register
from anyreduce_lightning._strategy import AnyReduceStrategy

__all__ = ["AnyReduceStrategy"]

_register()
