"""Runs `[-m] SCRIPT ARGUMENT...` with the wrappers installed, and no help from PYTHONPATH."""

import runpy
import sys

from anyreduce._intercept.site import _anyreduce_hook

if __name__ == "__main__":
    _anyreduce_hook.start()
    is_module = sys.argv[1] == "-m"
    del sys.argv[: 1 + is_module]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
