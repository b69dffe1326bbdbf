"""Checks the devices that are asked for, and has all ranks number them alike."""

import contextlib
import os
import sys
import threading
from typing import Any

from anyreduce import PlacementError
from anyreduce._adapter import (
    Stock,
    count,
    is_serving,
    named_arguments,
    replace,
    resolve,
    this_machine,
)
from anyreduce_lightning._packages import SPLIT_NAME, STRATEGY_NAMES
from anyreduce_lightning._strategies.base import BaseStrategy
from anyreduce_lightning._strategies.split import Splitting

_replacing = threading.RLock()  # Another thread may be making a Trainer too.


def make_connector(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Check first, since the connector chooses devices, and fails, before it asks a strategy."""
    given = named_arguments(stock, args, kwargs)
    strategy = given.get("strategy")
    name = strategy.lower() if isinstance(strategy, str) else None
    if not (name in STRATEGY_NAMES or isinstance(strategy, BaseStrategy | Splitting)):
        stock(*args, **kwargs)
        return
    _check_request(given.get("accelerator", "auto"), devices := given.get("devices", "auto"))
    if devices == "auto" and (name == SPLIT_NAME or isinstance(strategy, Splitting)):
        # In a notebook Lightning would take one, since it could not start ranks there.
        args, kwargs = (), given | {"devices": this_machine().gpu_count or "auto"}
    # The name serves only to refuse DDP on MPS, which is one device and so no DDP to us.
    with _replacing, replace(sys.modules[stock.__module__], "ParallelStrategy", ()):
        stock(*args, **kwargs)


def start_scripts(stock: Stock, launcher: Any) -> None:
    """An earlier Trainer has set CUDA_DEVICE_ORDER, too late for this process but not for ranks."""
    is_ours = launcher.is_for_anyreduce or is_serving()
    in_force = this_machine().variables_in_force() if is_ours else {}
    with contextlib.ExitStack() as undo:
        for name, value in in_force.items():
            if (earlier := os.environ.get(name)) is None:
                undo.callback(os.environ.pop, name)
            else:
                undo.callback(os.environ.update, {name: earlier})
            os.environ[name] = value
        stock(launcher)


def _check_request(accelerator: object, devices: object) -> None:
    """Raise with the cause. Lightning's errors have none, and a mistyped mask gets it the CPU."""
    if accelerator not in ("auto", "gpu", "cuda"):
        return
    machine, wanted = this_machine(), _read_devices(devices)
    if isinstance(wanted, list):
        if not machine.has_mps:
            for index in wanted:
                resolve(f"cuda:{index}", machine, asked=f"devices={devices!r}")
        return
    best = resolve(str(accelerator), machine, asked=f'accelerator="{accelerator}"')
    if best.type == "cuda" and wanted > machine.gpu_count:
        masks = "".join(f" under {mask}" for mask in machine.masks)
        raise PlacementError(
            f"devices={devices!r} was asked for, but this process sees "
            f"{count(machine.gpu_count, 'GPU')}{masks}.\nUse devices={machine.gpu_count}."
        )


def _read_devices(devices: object) -> list[int] | int:
    """Return indices, or a number of devices. Anything else gives 0, and is left to Lightning."""
    if isinstance(devices, str):
        entries = [entry.strip() for entry in devices.split(",") if entry.strip()]
        if not entries or not all(entry.isdecimal() for entry in entries):
            return 0
        return [int(entry) for entry in entries] if "," in devices else int(entries[0])
    if isinstance(devices, list | tuple):
        return list(devices) if all(type(i) is int and i >= 0 for i in devices) else 0
    return devices if isinstance(devices, int) else 0
