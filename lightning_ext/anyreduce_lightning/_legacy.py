"""The old names that a strategy pickled by release 0.1.0 or 0.2.0 holds. Nothing else uses them."""

from anyreduce._adapter import OldModule
from anyreduce_lightning._launcher import _blank
from anyreduce_lightning._strategies.fabric import _SyncControl

OldModule("anyreduce_lightning._upstream")
OldModule("anyreduce_lightning._upstream.hooks", _SyncControl=_SyncControl)
OldModule("anyreduce_lightning._upstream.launcher", _blank=_blank)
