"""RLlib's learners on the device that was asked for, over a backend that works."""

from anyreduce_rllib._api import configure, plan_of
from anyreduce_rllib._hooks import install as _install

__all__ = ["configure", "plan_of"]

_install()
