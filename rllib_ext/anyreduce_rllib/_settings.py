"""Our options, as they are kept in `learner_config_dict["anyreduce"]`.

That dict survives everything that Tune and checkpoints do to a config. It is stored in users'
checkpoints, so its form must stay readable.
"""

import dataclasses
import pydoc
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from anyreduce import OptionError
from anyreduce._options import Options, parse_device, refuse_unknown

_KEY = "anyreduce"
_MARKER_KEY = "plugin"


class _ImportsUsWhenLoaded(str):
    """A Tune trial or a restored Algorithm runs in a process that has never imported us.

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

    @classmethod
    def parse(cls, given: Mapping[str, object], source: str) -> "Settings":
        refuse_unknown(given, ("device", "backend", "reduction", "timeout"), source)
        device = given.get("device")
        return cls(
            None if device is None else parse_device(device),
            Options.parse(
                given.get("backend", "auto"), given.get("reduction", "auto"), given.get("timeout")
            ),
        )

    @classmethod
    def of(cls, config: AlgorithmConfig) -> "Settings":
        stored, source = config.learner_config_dict[_KEY], f'learner_config_dict["{_KEY}"]'
        if not isinstance(stored, Mapping):
            raise OptionError(f"{source} is {stored!r}. Set it with anyreduce_rllib.configure().")
        return cls.parse({name: stored[name] for name in stored if name != _MARKER_KEY}, source)

    def store_in(self, config: AlgorithmConfig) -> None:
        ours = {"device": self.device, **dataclasses.asdict(self.options), _MARKER_KEY: MARKER}
        config.learner_config_dict = {**config.learner_config_dict, _KEY: ours}


def opted_in(config: object) -> bool:
    return _KEY in (getattr(config, "learner_config_dict", None) or ())
