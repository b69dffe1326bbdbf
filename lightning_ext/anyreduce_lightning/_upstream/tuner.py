"""Brings a learning rate that spawned or forked ranks have found back to their parent."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyreduce._adapter import require_attributes
from anyreduce_lightning._packages import Package


class Outcome(NamedTuple):
    """What a rank's fit(), or another entry point, has come to."""

    results: object
    searches: list[Any]  # Of each LearningRateFinder that the Trainer was given.
    rates: dict[str, float]  # The attributes that any has set.
    was_only_a_search: bool


def require_tuner_hooks(package: Package) -> None:
    finder = package.module("callbacks").LearningRateFinder()
    require_attributes(finder, "_update_attr", "_attr_name")
    require_attributes(package.module("tuner.lr_finder"), "_determine_lr_attr_name")
    require_attributes(package.module("trainer.call"), "_TunerExitException", "_call_teardown_hook")


def call_in_rank(
    package: Package, trainer: Any, function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> Outcome:
    call, finders = package.module("trainer.call"), _finders(package, trainer)
    try:
        results, was_only_a_search = function(*args, **kwargs), False
    except call._TunerExitException:  # Stock catches it above its launcher, and does the same.
        call._call_teardown_hook(trainer)
        trainer._teardown()
        trainer.state.status = package.module("trainer.states").TrainerStatus.FINISHED
        trainer.state.stage = None
        results, was_only_a_search = None, True
    name_of = package.module("tuner.lr_finder")._determine_lr_attr_name
    rates = {
        name_of(trainer.lightning_module, finder._attr_name): rate
        for finder in _finders(package, trainer)  # By now, also the model's own.
        if finder._update_attr and (rate := (search := _search(finder)) and search.suggestion())
    }
    return Outcome(results, list(map(_search, finders)), rates, was_only_a_search)


def adopt_searches(package: Package, trainer: Any, args: Sequence[Any], outcome: Outcome) -> None:
    """`args` are those of fit()."""
    for finder, search in zip(_finders(package, trainer), outcome.searches, strict=True):
        finder.optimal_lr = search
    for name, rate in outcome.rates.items():
        for each in args:  # It may hold the rate, and only the ranks have attached it.
            if isinstance(each, package.module("core").LightningDataModule):
                trainer.datamodule, trainer.lightning_module.trainer = each, trainer
        package.module("utilities.parsing").lightning_setattr(trainer.lightning_module, name, rate)


def _search(finder: Any) -> Any:
    return getattr(finder, "optimal_lr", None)  # In older releases, only a search sets it.


def _finders(package: Package, trainer: Any) -> list[Any]:
    kind = package.module("callbacks").LearningRateFinder
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]
