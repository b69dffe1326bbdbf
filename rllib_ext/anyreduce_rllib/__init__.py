"""Puts RLlib's learners on the device that was asked for, over a backend that works."""

from anyreduce._adapter import RAY as _RAY

with _RAY.adapting(extra="rllib"):
    from anyreduce_rllib._api import configure, plan_of, restore
    from anyreduce_rllib._hooks import install as _install

    _install()

__all__ = ["configure", "plan_of", "restore"]
