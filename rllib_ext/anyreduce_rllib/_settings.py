"""Our options, as they are kept in `learner_config_dict["anyreduce"]`.

That dict survives everything that Tune and checkpoints do to a config. It is stored in users'
checkpoints, so its form must stay readable.
"""

import dataclasses
import functools
import pydoc
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.search.sample import Categorical, Domain

from anyreduce import OptionError
from anyreduce._adapter import (
    RAY,
    Options,
    is_serving,
    note_once,
    parse_device,
    refuse_unknown,
    setting,
    switch_from_environment,
    warn_if_untested,
)

KEY = "anyreduce"
_MARKER_KEY = "plugin"
_OPTIONS = ("device", "backend", "reduction", "timeout", "max_restarts", "fast_paths")
_GRID = "grid_search"

# For patched functions that are given no config: whether the caller's has opted in.
CALLER_OPTED_IN = ContextVar("caller_opted_in", default=False)
calling_as_opted_in = functools.partial(setting, CALLER_OPTED_IN, True)


class _ImportsUsWhenLoaded(str):
    """A string whose unpickling imports us, as a Tune trial or a restored Algorithm needs.

    pydoc.locate imports this package on unpickling, or gives None where it is not installed.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return pydoc.locate, ("anyreduce_rllib._settings.MARKER",)

    def __deepcopy__(self, memo: object) -> "_ImportsUsWhenLoaded":
        return self


MARKER = _ImportsUsWhenLoaded("anyreduce_rllib")


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str | None
    options: Options
    max_restarts: int = 0
    fast_paths: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, object], source: str) -> "Settings":
        refuse_unknown(given, _OPTIONS, source)
        device, fast_paths = given.get("device"), given.get("fast_paths", True)
        if fast_paths not in (True, False):
            raise OptionError(f"fast_paths={fast_paths!r} cannot be used. Give True or False.")
        return cls(
            None if device is None else parse_device(device),
            Options.parse(
                given.get("backend", "auto"), given.get("reduction", "auto"), given.get("timeout")
            ),
            parse_count("max_restarts", given.get("max_restarts", 0)),
            bool(fast_paths),
        )

    @classmethod
    def of(cls, config: AlgorithmConfig) -> "Settings":
        stored, source = config.learner_config_dict[KEY], f'learner_config_dict["{KEY}"]'
        if not isinstance(stored, Mapping):
            raise OptionError(f"{source} is {stored!r}. Set it with anyreduce_rllib.configure().")
        if searched := [name for name in stored if _is_search_space(stored[name])]:
            raise OptionError(
                f"{searched[0]} is a search space. Give it one value, or give this config to a "
                "Tuner as its param_space."
            )
        return cls.parse({name: stored[name] for name in stored if name != _MARKER_KEY}, source)

    def as_options(self) -> dict[str, Any]:
        # Tuner.restore() refuses a key that the stored experiment lacks.
        newer = {"max_restarts": self.max_restarts, "fast_paths": self.fast_paths}
        chosen = {name: value for name, value in newer.items() if value != getattr(Settings, name)}
        return {"device": self.device, **dataclasses.asdict(self.options), **chosen}


def store(config: AlgorithmConfig, given: Mapping[str, Any]) -> None:
    """Check the options, and put them in `config`. Search spaces are kept for Tune to resolve."""
    refuse_unknown(given, _OPTIONS, "configure()")
    searched = {name: value for name, value in given.items() if _is_search_space(value)}
    for name, space in searched.items():
        grid = space[_GRID] if isinstance(space, Mapping) else ()
        for choice in space.categories if isinstance(space, Categorical) else grid:
            Settings.parse({name: choice}, "configure()")
    fixed = {name: value for name, value in given.items() if name not in searched}
    settings = Settings.parse(fixed, "configure()")
    ours = settings.as_options() | searched
    if (
        switch_from_environment("ANYREDUCE_FAST_PATHS") is False
    ):  # For a program that is not edited.
        ours["fast_paths"] = False
    config.learner_config_dict = {**config.learner_config_dict, KEY: {**ours, _MARKER_KEY: MARKER}}


def parse_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
        raise OptionError(f"{name}={value!r} cannot be used. Give a whole number, 0 or more.")
    return int(value)


def served(config: AlgorithmConfig, *, in_place: bool = False) -> AlgorithmConfig:
    """Return `config`, which under `anyreduce run` or `enable` is opted in as by configure()."""
    if opted_in(config) or not (is_serving() and config.enable_rl_module_and_learner):
        return config
    # A package that failed to import has left only some of its patches.
    if config.framework_str == "torch" and __package__ in sys.modules:
        config = config if in_place else config.copy(copy_frozen=False)
        store(config, {})
        warn_if_untested(RAY)
        note_once("RLlib runs as if anyreduce_rllib.configure(config) had been called")
    return config


def renew_marker(trial_config: object) -> None:
    """Put the marker back. A restored Tuner reads configs from JSON, as plain strings."""
    if isinstance(trial_config, dict):
        stored = (trial_config.get("learner_config_dict") or {}).get(KEY)
        if isinstance(stored, dict):
            stored[_MARKER_KEY] = MARKER


def opted_in(config: object) -> bool:
    return isinstance(config, AlgorithmConfig) and KEY in (config.learner_config_dict or ())


def _is_search_space(value: object) -> bool:
    return isinstance(value, Domain) or (isinstance(value, Mapping) and _GRID in value)
