"""Checks the arguments of split()."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import torch

from anyreduce._devices.discovery import this_machine
from anyreduce._devices.placement import locate, parse_device, resolve
from anyreduce._errors import OptionError
from anyreduce._log import count


@dataclasses.dataclass(frozen=True)
class SplitOptions:
    shares: tuple[float, ...] | None
    chunks: int

    @classmethod
    def parse(cls, shares: object, chunks: object) -> "SplitOptions":
        if not isinstance(chunks, Integral) or isinstance(chunks, bool) or chunks < 1:
            raise OptionError(f"chunks={chunks!r} is not a number of pieces. Use 1 or more.")
        return cls(None if shares is None else _parse_shares(shares), int(chunks))

    def require_a_share_each(self, gpus: int) -> None:
        if self.shares and len(self.shares) != gpus:
            raise OptionError(
                f"shares has {count(len(self.shares), 'number')}, for {count(gpus, 'GPU')}.\n"
                "Give one for each GPU, or choose the GPUs with `devices`."
            )


def choose_cards(devices: object) -> tuple[torch.device, ...]:
    """Return the GPUs that `devices` means: all, that many, or those that it lists."""
    machine = this_machine()
    asked = "A split" if devices is None else f"devices={devices!r}"
    resolve("cuda", machine, asked=asked)
    if devices is None or (isinstance(devices, str) and devices == "auto"):
        devices = machine.gpu_count
    if isinstance(devices, Integral):
        devices = range(int(devices))
    elif isinstance(devices, str):
        devices = devices.split(",")
    try:
        names = list(map(parse_device, devices if isinstance(devices, Iterable) else [devices]))
    except OptionError:
        names = []
    if not names or len(set(names)) < len(names) or any(n[:5] != "cuda:" for n in names):
        raise OptionError(
            f"{asked} cannot be used. List each GPU once, as in devices=[0, 1], or give their "
            "number, as in devices=2."
        )
    cards = tuple(resolve(name, machine, asked=asked) for name in names)
    for card in cards:
        locate(card, machine, str(card))  # Starts CUDA, or says why it cannot.
    return cards


def _parse_shares(value: object) -> tuple[float, ...]:
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else []
    shares = tuple(float(each) if isinstance(each, Real) else math.nan for each in listed)
    if not shares or not all(0 < each < math.inf for each in shares):
        raise OptionError(
            f"shares={value!r} cannot be used. Give a positive number for each GPU, as in "
            "shares=(2, 1)."
        )
    return shares
