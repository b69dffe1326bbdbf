"""Runs an env runner's connector pipelines with fused pieces, and leaves the pipelines unchanged."""

from collections.abc import Sequence
from typing import Any

from anyreduce._adapter import Stock
from anyreduce_rllib._fast.connectors import FUSED, FusedPiece
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths, is_stock

_CALLS_BETWEEN_TIMERS = 32


class FusedPipeline:
    """Stands in for a pipeline in stock's `__call__`, which reads only `connectors`."""

    def __init__(self, paths: FastPaths, pieces: Sequence[Any]) -> None:
        self.pieces = list(pieces)
        self.connectors = _fuse(paths, self.pieces, FUSED)
        self._logs_only_timers = all(is_stock(each, "__call__") for each in pieces)
        self._calls = -1

    def skips_timers(self) -> bool:
        """Timing each piece takes longer than most pieces do."""
        self._calls += 1
        return self._logs_only_timers and self._calls % _CALLS_BETWEEN_TIMERS != 0


def call(stock: Stock, pipeline: Any, **given: Any) -> Any:
    paths = ACTIVE.get()
    if paths is None or not _belongs_to(paths.owner, pipeline):
        return stock(pipeline, **given)
    fused = paths.plans.get(pipeline)
    if fused is None or fused.pieces != pipeline.connectors:
        fused = paths.plans[pipeline] = FusedPipeline(paths, pipeline.connectors)
    if fused.skips_timers():
        given["metrics"] = None
    return stock(fused, **given)


def _belongs_to(runner: object, pipeline: object) -> bool:
    parts = vars(runner)
    return pipeline is parts.get("_env_to_module") or pipeline is parts.get("_module_to_env")


def _fuse(paths: FastPaths, pieces: list[Any], kinds: Sequence[type[FusedPiece]]) -> list[Any]:
    """Return `pieces`, with one of these kinds in place of each run that it can replace."""
    if not kinds:
        return pieces
    kind, *shorter = kinds
    names = [type(each).__name__ if is_stock(each, "__call__") else "" for each in pieces]
    run = [name for name in kind.replaces.split() if name in names or name != _NEWER]
    for start in range(len(pieces)):
        if names[start : (end := start + len(run))] == run:
            fused = kind(paths, pieces[start:end], _fuse(paths, pieces[start:end], shorter))
            before, after = (_fuse(paths, each, shorter) for each in (pieces[:start], pieces[end:]))
            return [*before, fused, *after]
    return _fuse(paths, pieces, shorter)


_NEWER = "AddTimeDimToBatchAndZeroPad"  # In Ray 2.41, the next piece does its work.
