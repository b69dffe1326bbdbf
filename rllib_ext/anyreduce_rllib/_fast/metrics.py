"""FastMetricsLogger, which puts off work until its metrics are read."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from anyreduce_rllib._compat import CAN_LOG_LATER, REDUCTION, STATS
from anyreduce_rllib._fast.paths import FastPaths, require_alike

Key = str | tuple[str, ...]


class FastMetricsLogger(MetricsLogger):
    """Adds up counts itself, and computes a metric that will be overwritten only if it is read.

    Every reader goes through `stats`, which first catches up. So all see what stock would show.
    """

    _counts: dict[int, tuple[Any, int]]  # By the id of their Stats.
    _later: dict[Collection[Key], Callable[[], None]]

    @property
    def stats(self) -> Any:
        if self._counts or self._later:
            self.catch_up()
        return vars(self)["stats"]

    @stats.setter
    def stats(self, stats: Any) -> None:
        self.catch_up()
        vars(self)["stats"] = stats

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        with self._threading_lock:
            if (stats := self._find(key)) is None or isinstance(value, STATS):
                super().log_value(key, value, **options)
            elif type(value) is int and _is_a_total(stats):
                self._counts[id(stats)] = stats, self._counts.get(id(stats), (0, 0))[1] + value
            else:
                stats.push(value.detach() if hasattr(value, "detach") else value)

    def log_time(self, key: Any, **options: Any) -> Any:
        stats = self._find(key)
        return super().log_time(key, **options) if stats is None else stats

    def log_later(self, keys: tuple[Key, ...], log: Callable[[], None]) -> None:
        with self._threading_lock:
            if all(getattr(self._look_up(key), "_window", 0) == 1 for key in keys):
                self._later[keys] = log
            else:  # They are new, or somebody wants more than the last value.
                self.catch_up()
                log()

    def catch_up(self) -> None:
        with self._threading_lock:
            counts, later, self._counts, self._later = self._counts, self._later, {}, {}
            for stats, count in counts.values():
                stats.push(count)
            for log in later.values():
                log()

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
    metrics._counts, metrics._later = {}, {}
    metrics.__class__ = FastMetricsLogger
    return metrics


def _is_a_total(stats: Any) -> bool:
    is_windowed = getattr(stats, "_window", None) is not None
    return getattr(stats, REDUCTION, None) in ("sum", "lifetime_sum") and not is_windowed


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
