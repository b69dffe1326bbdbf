"""Adapts each of Lightning's packages as it is imported, be that before us or after."""

import contextlib
import functools
import importlib
import importlib.util
from typing import NoReturn

import wrapt

from anyreduce._adapter import DependencyError
from anyreduce_lightning import _packages
from anyreduce_lightning._packages import Package

# Each of these modules registers its strategies as it is imported.
_ADAPTERS = {
    _packages.LIGHTNING_PYTORCH: "_pytorch",
    _packages.LIGHTNING_FABRIC: "fabric",
    _packages.STANDALONE_PYTORCH: "pytorch_lightning",
    _packages.STANDALONE_FABRIC: "lightning_fabric",
}


def adapt_on_import() -> None:
    if not any(importlib.util.find_spec(package.dependency.package) for package in _ADAPTERS):
        with _packages.LIGHTNING_PYTORCH.adapting():  # Raises, and says what to install.
            pass
    for package in _ADAPTERS:
        hook = functools.partial(_adapt, package)
        wrapt.register_post_import_hook(hook, package.dependency.package)


def _adapt(package: Package, imported: object) -> None:
    try:
        importlib.import_module(f"anyreduce_lightning.{_ADAPTERS[package]}")
    except DependencyError as error:
        # Some library may be importing this package for itself. Only asking for us is an error.
        with contextlib.suppress(ImportError, AttributeError):
            for name in _packages.STRATEGY_NAMES:
                package.register(name, functools.partial(_refuse, str(error)))


def _refuse(reason: str) -> NoReturn:
    raise DependencyError(reason)
