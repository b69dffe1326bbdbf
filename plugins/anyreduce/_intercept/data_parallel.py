"""Tells a program with nn.DataParallel what would help it."""

import os
import sys

from anyreduce._devices.discovery import built_with
from anyreduce._log import note_once

_SPLIT = "`model = anyreduce.split(model)`"


def advise(gpus: int) -> None:
    note_once(
        "this program uses nn.DataParallel, which keeps the whole model on each GPU and is often "
        f"no faster than one. anyreduce cannot speed that up. {_advice(gpus)}"
    )


def _advice(gpus: int) -> str:
    can_start_ranks = "distributed" in built_with() and "RANK" not in os.environ
    in_notebook = "ipykernel" in sys.modules
    start = f"start it with `anyreduce run -n {gpus} SCRIPT`"
    if in_notebook:
        start = f"put the training in a function, and call `anyreduce.launch(train, {gpus})`"
    # Transformers' Trainer is built on Accelerate, and takes DataParallel if it is not a rank.
    accelerate = sys.modules.get("accelerate.state")
    if not (accelerate and accelerate.is_initialized()):
        other = f" If the script has a mode for torchrun, {start} instead."
        other *= can_start_ranks and not in_notebook
        return f"Write {_SPLIT} in its place, with chunks=4 to keep the GPUs busy.{other}"
    if can_start_ranks:
        return f"For a process on each GPU, {start}. The batch size stays the same."
    return f"Give the trainer {_SPLIT}, and it will not use DataParallel."
