"""Puts RLlib's learners on the device that was asked for, over a backend that works."""

from anyreduce._adapter import RAY as _RAY
from anyreduce._adapter import install as _install_rows
from anyreduce._adapter import install_on_import as _install_later

with _RAY.adapting(extra="rllib"):
    from anyreduce_rllib import _install, _legacy  # noqa: F401
    from anyreduce_rllib._api import configure, plan_of, restore

    _install_rows(*_install.ON_IMPORT)
    _install_later(_install.DREAMER)

__all__ = ["configure", "plan_of", "restore"]
