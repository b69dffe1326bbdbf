"""FastMetricsLogger, which puts off work until its metrics are read."""

import functools
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from torch import Tensor

from anyreduce_rllib._compat import CAN_LOG_LATER, REDUCTION, STATS
from anyreduce_rllib._fast.paths import FastPaths, require_alike

Key = str | tuple[str, ...]


class FastMetricsLogger(MetricsLogger):
    """Collects plain numbers in lists, and computes a costly metric only if it is read.

    Every reader goes through `stats`, which first catches up. So all see what stock would show.
    """

    _held: dict[int, tuple[Any, list[float]]]  # Each Stats, by its id, with its new values.
    _later: dict[Collection[Key], Callable[[], None]]

    @property
    def stats(self) -> Any:
        if self._held or self._later:
            self.catch_up()
        return vars(self)["stats"]

    @stats.setter
    def stats(self, stats: Any) -> None:
        self.catch_up()
        vars(self)["stats"] = stats

    def __reduce_ex__(self, protocol: object) -> Any:
        """A copy or a pickle is stock's logger, which opens without us."""
        self.catch_up()
        state = {name: each for name, each in vars(self).items() if name not in ("_held", "_later")}
        return object.__new__, (MetricsLogger,), state

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        with self._threading_lock:
            if (stats := self._find(key)) is None or isinstance(value, STATS):
                super().log_value(key, value, **options)
            elif type(value) in (int, float):
                self.hold(stats, value)
            else:
                self._push(*self._held.pop(id(stats), (stats, [])))
                stats.push(value.detach() if isinstance(value, Tensor) else value)

    def log_time(self, key: Any, **options: Any) -> Any:
        with self._threading_lock:
            stats = self._find(key)
        return super().log_time(key, **options) if stats is None else _Timer(self, stats)

    def hold(self, stats: Any, value: float) -> None:
        if (held := self._held.get(id(stats))) is None:
            held = self._held[id(stats)] = stats, []
        held[1].append(value)

    def log_later(self, keys: tuple[Key, ...], log: Callable[[], None]) -> None:
        with self._threading_lock:
            if all(getattr(self._look_up(key), "_window", 0) == 1 for key in keys):
                self._later.pop(keys, None)  # To keep the order of the calls.
                self._later[keys] = log
            else:  # They are new, or somebody wants more than the last value.
                log()

    def catch_up(self) -> None:
        with self._threading_lock:
            later, self._later = self._later, {}
            for log in later.values():
                log()
            while self._held:
                self._push(*self._held.popitem()[1])

    @staticmethod
    def _push(stats: Any, values: list[float]) -> None:
        is_a_total = getattr(stats, REDUCTION, None) in ("sum", "lifetime_sum")
        are_counts = set(map(type, values)) == {int}  # Stock's sum leaves out NaN.
        if is_a_total and are_counts and getattr(stats, "_window", None) is None:
            values = [sum(values)]
        for value in values:
            stats.push(value)

    def _find(self, key: Any) -> Any:
        """Return the Stats of `key`, or None if that takes stock's way."""
        for keys in self._later:
            if key in keys:
                return None
        return self._look_up(key)

    def _look_up(self, key: Any) -> Any:
        found = vars(self)["stats"]
        try:
            for part in key if type(key) is tuple else (key,):
                found = found[part]
        except (KeyError, TypeError):
            return None
        return None if type(found) is dict else found


class _Timer:
    def __init__(self, metrics: FastMetricsLogger, stats: Any) -> None:
        self._metrics, self._stats = metrics, stats

    def __enter__(self) -> Any:
        self._started = time.perf_counter()
        return self._stats

    def __exit__(self, *_: object) -> None:
        with self._metrics._threading_lock:
            self._metrics.hold(self._stats, time.perf_counter() - self._started)


class Recorder(dict[Key, Any]):
    """Stands in for a MetricsLogger in a proof. It has each key's last value and its window."""

    def log_value(self, key: Key, value: Any, *, window: int) -> None:
        self[key] = value, window

    def log_dict(self, values: Mapping[str, Any], *, key: str, window: int) -> None:
        self.update({(key, name): (value, window) for name, value in values.items()})


def speed_up(paths: FastPaths, metrics: MetricsLogger) -> None:
    """Make `metrics` a FastMetricsLogger. Others hold it already, so it stays the same object."""
    is_known = type(metrics) in (MetricsLogger, FastMetricsLogger) and CAN_LOG_LATER
    if is_known and paths.allows("metrics", [None], _prove) and type(metrics) is MetricsLogger:
        _convert(metrics)


def log_later(metrics: MetricsLogger, keys: tuple[Key, ...], log: Callable[[], None]) -> None:
    """Call `log`, which sets these keys with a window of 1, unless it is superseded unread."""
    if isinstance(metrics, FastMetricsLogger):
        metrics.log_later(keys, log)
    else:
        log()


def catch_up(metrics: MetricsLogger) -> None:
    if isinstance(metrics, FastMetricsLogger):
        metrics.catch_up()


def _convert(metrics: Any) -> Any:
    metrics._held, metrics._later = {}, {}
    metrics.__class__ = FastMetricsLogger
    return metrics


def _prove() -> None:
    def outcome(metrics: MetricsLogger) -> list[float]:
        kinds: list[dict[str, Any]] = [{}, {"reduce": "sum"}, {"reduce": "max"}, {"window": 2}]
        for value in (1, 8, 4, 2):
            for number, options in enumerate(kinds):
                metrics.log_value(("now", str(number)), value, **options)
            log = functools.partial(metrics.log_value, "later", value, window=1)
            log_later(metrics, ("later",), log)
        return [float(each) for each in (*metrics.peek("now").values(), metrics.peek("later"))]

    require_alike(lambda: outcome(_convert(MetricsLogger())), lambda: outcome(MetricsLogger()))
