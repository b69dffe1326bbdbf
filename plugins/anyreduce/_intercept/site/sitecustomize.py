"""`anyreduce run` puts this folder on PYTHONPATH, so that every process of a job runs this."""

import importlib.machinery
import importlib.util
import os
import sys

import _anyreduce_hook  # type: ignore[import-not-found]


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
    _anyreduce_hook.start()
    if importlib.util.find_spec("anyreduce"):  # A script may call a tool with a Python of its own.
        from anyreduce._intercept.pythonpath import pass_on_to_children

        pass_on_to_children()
