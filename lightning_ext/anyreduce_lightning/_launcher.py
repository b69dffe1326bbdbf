"""Lightning's launcher for spawned and forked ranks, with the processes started and ended by us.

Stock's cannot serve a notebook without fork, shows whichever rank failed first to exit, outlives
Ctrl-C, and hangs on a result larger than a pipe.
"""

import functools
import multiprocessing
import os
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anyreduce import AnyReduceError
from anyreduce._adapter import TOKEN_VARIABLE, announce, job_token, new_token, run_ranks
from anyreduce_lightning._packages import Package

_MODULE = "strategies.launchers.multiprocessing"
_Stock: Any = object


class _Outcome(NamedTuple):
    """What a rank's fit(), or another entry point, has come to."""

    results: object
    searches: list[Any]  # Of each LearningRateFinder that the Trainer was given.
    rates: dict[str, float]  # The attributes that any has set.
    was_only_a_search: bool


def make_launcher(strategy: Any, start_method: str | None) -> Any:
    """Make the launcher. No `start_method` is for a notebook, whose cells cannot be imported."""
    return _subclass(strategy._package)(strategy, start_method)


@functools.cache
def _subclass(package: Package) -> type[Any]:
    """Subclass stock's launcher, since Lightning tells by its class that the parent is no rank."""
    return type("Launcher", (_Launcher, package.module(_MODULE)._MultiProcessingLauncher), {})


def _blank(package: Package) -> object:
    return object.__new__(_subclass(package))


class _Launcher(_Stock):  # type: ignore[misc]
    is_interactive_compatible = True

    def __init__(self, strategy: Any, start_method: str | None) -> None:
        super().__init__(strategy, start_method or "spawn")
        self._package: Package = strategy._package
        self._method = start_method
        self._has_fitted = False
        # Under "spawn", stock gives each rank its own copy of weights that torch has shared.
        self._start_method = "fork" if start_method in (None, "fork") else "spawn"

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._package,), vars(self)

    def launch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._package.is_fabric:
            return self._run(function, args, kwargs)
        trainer = kwargs.pop("trainer")
        fitting = trainer.state.fn == "fit"
        if fitting and self._has_fitted:
            raise AnyReduceError(
                "This Trainer has fitted in other processes, and lacks their optimizer state and "
                "progress.\nMake a new Trainer. To carry on, give its fit() a ckpt_path."
            )
        in_rank = functools.partial(self._call_in_rank, trainer, function)
        output = self._run(trainer, in_rank, args, kwargs)
        outcome: _Outcome = output.trainer_results
        self._has_fitted |= fitting and not outcome.was_only_a_search
        self._recover_results_in_main_process(output, trainer)
        if fitting:
            self._adopt_searches(trainer, args, outcome)
        return outcome.results

    def _run(self, *call: object) -> Any:
        stock, strategy, method = self._package.module(_MODULE), self._strategy, self._method
        if method is None and strategy._start_method == "popen" and _can_fork():
            method = "fork"  # As stock does in a notebook.
        if method is None:
            announce(
                "anyreduce: starting the ranks as fresh processes. They get what the cells define, "
                "but not changes made inside imported modules."
            )
        elif method in ("fork", "forkserver"):
            stock._check_bad_cuda_fork()
        elif method == "spawn":
            stock._check_missing_main_guard()
        state = None if method == "fork" else stock._GlobalStateSnapshot.capture()
        shared = {
            "MASTER_PORT": str(strategy.cluster_environment.main_port),
            TOKEN_VARIABLE: new_token() if strategy.num_nodes == 1 else job_token(),
        }
        variables = [{**shared, "LOCAL_RANK": str(rank)} for rank in range(strategy.num_processes)]
        work = functools.partial(self._run_rank, call, state)
        output, strategy._plan = run_ranks(work, variables, method)[0]
        return output

    def _run_rank(self, call: tuple[object, ...], state: object, rank: int) -> Any:
        outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._wrapping_function(rank, *call, outbox, state)
        return None if rank else (outbox.get(), self._strategy._plan)

    def _call_in_rank(
        self, trainer: Any, function: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> _Outcome:
        call, finders = self._package.module("trainer.call"), self._finders(trainer)
        try:
            results, was_only_a_search = function(*args, **kwargs), False
        except call._TunerExitException:  # Stock catches it above its launcher, and does the same.
            call._call_teardown_hook(trainer)
            trainer._teardown()
            trainer.state.status = self._package.module("trainer.states").TrainerStatus.FINISHED
            trainer.state.stage = None
            results, was_only_a_search = None, True
        name_of = self._package.module("tuner.lr_finder")._determine_lr_attr_name
        rates = {
            name_of(trainer.lightning_module, finder._attr_name): rate
            for finder in self._finders(trainer)  # By now, also the model's own.
            if finder._update_attr and (rate := (search := _search(finder)) and search.suggestion())
        }
        return _Outcome(results, list(map(_search, finders)), rates, was_only_a_search)

    def _adopt_searches(self, trainer: Any, args: Sequence[Any], outcome: _Outcome) -> None:
        """Give the parent the learning rates that the ranks found. `args` are those of fit()."""
        for finder, search in zip(self._finders(trainer), outcome.searches, strict=True):
            finder.optimal_lr = search
        parsing = self._package.module("utilities.parsing")
        for name, rate in outcome.rates.items():
            for each in args:  # It may hold the rate, and only the ranks have attached it.
                if isinstance(each, self._package.module("core").LightningDataModule):
                    trainer.datamodule, trainer.lightning_module.trainer = each, trainer
            parsing.lightning_setattr(trainer.lightning_module, name, rate)

    def _finders(self, trainer: Any) -> list[Any]:
        kind = self._package.module("callbacks").LearningRateFinder
        return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def _search(finder: Any) -> Any:
    return vars(finder).get("optimal_lr")  # Before Lightning 2.5.3, only a search sets it.


def _can_fork() -> bool:
    """Find out by trial, since even torch.cuda.is_available() can spoil CUDA for forked ranks."""
    if "fork" not in multiprocessing.get_all_start_methods() or torch.cuda.is_initialized():
        return False
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: os._exit(int(torch.cuda._is_in_bad_fork())))
    child.start()
    child.join()
    return child.exitcode == 0
