"""Turns what users type into checked values. Looks at no hardware."""

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from numbers import Integral, Real

from anyreduce._backends.registry import BACKENDS
from anyreduce._errors import OptionError

BACKEND_VARIABLE, REDUCTION_VARIABLE = VARIABLES = "ANYREDUCE_BACKEND", "ANYREDUCE_REDUCTION"
REDUCTIONS = ("auto", "cpu", "first_gpu", "sharded", "hierarchical")
# Long, because a slow rank is normal: rank 0 may be saving a checkpoint.
DEFAULT_TIMEOUT = 1800.0
# Longer ones overflow the nanosecond clocks in torch.distributed.
_LONGEST_TIMEOUT = 1e9
_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")

TimeoutLike = float | timedelta | None


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "auto"
    reduction: str = "auto"
    timeout: float = DEFAULT_TIMEOUT

    def __str__(self) -> str:
        """The options that all ranks must agree on."""
        return f'backend="{self.backend}", reduction="{self.reduction}"'

    @classmethod
    def parse(cls, backend: object, reduction: object, timeout: object) -> "Options":
        return cls(
            _parse_backend("backend", backend),
            parse_choice("reduction", reduction, REDUCTIONS),
            _parse_timeout(timeout),
        )

    def with_environment(self, environment: Mapping[str, str] = os.environ) -> "Options":
        """Apply the VARIABLES. Each replaces "auto", and never overrules the program's choice."""
        backend, reduction = (environment.get(name, "").strip() for name in VARIABLES)
        options = self
        if backend and self.backend == "auto":
            options = dataclasses.replace(
                options, backend=_parse_backend(BACKEND_VARIABLE, backend)
            )
        if reduction and self.reduction == "auto":
            reduction = parse_choice(REDUCTION_VARIABLE, reduction, REDUCTIONS)
            named = BACKENDS.get(self.backend)
            if not named or reduction in (*named.reductions, *named.multi_host_reductions):
                options = dataclasses.replace(options, reduction=reduction)
        return options


def parse_choice(name: str, value: object, choices: Collection[str]) -> str:
    cleaned = value.strip().lower() if isinstance(value, str) else repr(value)
    if isinstance(value, str) and cleaned in choices:
        return cleaned
    raise OptionError(
        f"{name}={value!r} is unknown.{suggest(cleaned, choices)} "
        f"Use one of {', '.join(map(repr, choices))}."
    )


def parse_rank_count(name: str, value: object) -> int | None:
    """Return the number of ranks, or None for "auto"."""
    text = str(value).strip().lower() if isinstance(value, str | Integral) else ""
    if text in ("auto", "gpu"):
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise OptionError(f'{name}={value!r} is not a number of ranks. Use 1 or more, or "auto".')
    return int(text)


def require_same_options(by_rank: Sequence[str]) -> None:
    for rank, options in enumerate(by_rank):
        if options != by_rank[0]:
            raise OptionError(
                f"Rank 0 asked for {by_rank[0]}, but rank {rank} for {options}.\n"
                f"Give every rank the same options, and the same {' and '.join(VARIABLES)}."
            )


def refuse_unknown(names: Iterable[str], known: Collection[str], caller: str) -> None:
    for name in names:
        if name not in known:
            raise OptionError(
                f"{caller} has no option {name!r}.{suggest(str(name), known)} "
                f"Its options are {', '.join(known)}."
            )


def seconds_from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    return _checked_seconds(variable, text, seconds)


def switch_from_environment(variable: str) -> bool | None:
    text = os.environ.get(variable, "").strip("\"' ").lower()  # cmd.exe keeps those.
    if text not in ("", *_ON, *_OFF):
        raise OptionError(f"{variable}={text} is unknown. Use 1 or 0, or leave it unset.")
    return text in _ON if text else None


def _parse_backend(name: str, value: object) -> str:
    return parse_choice(name, value, ("auto", "none", *BACKENDS))


def _parse_timeout(value: object) -> float:
    seconds = math.nan
    if value is None:
        seconds = DEFAULT_TIMEOUT
    elif isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    return _checked_seconds("timeout", value, seconds)


def _checked_seconds(name: str, given: object, seconds: float) -> float:
    if not seconds > 0:
        raise OptionError(f"{name}={given!r} cannot be used. Give a positive number of seconds.")
    return min(seconds, _LONGEST_TIMEOUT)


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
