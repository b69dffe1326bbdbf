"""Only for pickles from release 0.1.0, which name `anyreduce.init` by this module."""

from anyreduce._init.api import init

__all__ = ["init"]
