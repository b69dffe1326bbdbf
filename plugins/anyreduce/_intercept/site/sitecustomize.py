"""`anyreduce run` puts this folder on PYTHONPATH, so that every process of a job runs this."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed() -> None:
    here = os.path.realpath(os.path.dirname(__file__))
    folders = [os.path.realpath(entry) for entry in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    _run_shadowed()
finally:
    # A script may call a tool that has a Python of its own.
    if importlib.util.find_spec("anyreduce"):
        from anyreduce._intercept.hooks import install

        install()
