"""Runs connector pipelines with fused pieces, and leaves the pipelines unchanged."""

from collections.abc import Sequence
from typing import Any

from anyreduce._adapter import Stock
from anyreduce_rllib._fast.connectors import OF_A_LEARNER, OF_A_RUNNER
from anyreduce_rllib._fast.fused_piece import FusedPiece, Step
from anyreduce_rllib._fast.known import is_stock
from anyreduce_rllib._fast.paths import ACTIVE, FastPaths

Kinds = Sequence[type[FusedPiece]]
_PIPELINES: dict[str, Kinds] = {
    "_env_to_module": OF_A_RUNNER,
    "_module_to_env": OF_A_RUNNER,
    "_learner_connector": OF_A_LEARNER,
}
_CALLS_BETWEEN_TIMERS = 32  # Timing a piece takes longer than most pieces do.
_NEWER = "AddTimeDimToBatchAndZeroPad"  # In Ray 2.41, the next piece does its work.


class FusedPipeline:
    """Stands in for a pipeline in stock's `__call__`, with other `connectors`."""

    def __init__(self, paths: FastPaths, pipeline: Any, kinds: Kinds) -> None:
        self._pipeline, self.pieces = pipeline, list(pipeline.connectors)
        self.connectors = _fuse(paths, self.pieces, kinds)
        self.logs_only_timers = all(is_stock(each, "__call__") for each in self.pieces)
        self.is_all_fused = all(isinstance(each, FusedPiece) for each in self.connectors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipeline, name)


def call(stock: Stock, pipeline: Any, **given: Any) -> Any:
    if (paths := ACTIVE.get()) is None:
        return stock(pipeline, **given)
    fused = paths.pipelines.get(id(pipeline))
    if fused is None or fused.pieces != pipeline.connectors:
        own = {id(vars(paths.owner).get(name)): kinds for name, kinds in _PIPELINES.items()}
        if id(pipeline) not in own:
            return stock(pipeline, **given)
        fused = FusedPipeline(paths, pipeline, own[id(pipeline)])
        paths.pipelines[id(pipeline)] = fused
    calls = paths.plans[fused] = paths.plans.get(fused, -1) + 1
    if not (fused.logs_only_timers and calls % _CALLS_BETWEEN_TIMERS):
        return stock(fused, **given)
    if not (fused.is_all_fused and given.get("shared_data") is not None):
        return stock(fused, **given | {"metrics": None})
    batch, step = given["batch"], Step.of(given)
    for piece in fused.connectors:
        batch = piece.apply(batch, step)
    return batch


def _fuse(paths: FastPaths, pieces: list[Any], kinds: Kinds) -> list[Any]:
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
