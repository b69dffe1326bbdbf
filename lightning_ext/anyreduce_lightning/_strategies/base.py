"""What all our strategies share: they choose a backend, open its group, and report the plan."""

import contextlib
import dataclasses
import inspect
import multiprocessing
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from anyreduce import AnyReduceError, BackendError, Group, OptionError, Plan
from anyreduce._adapter import (
    LOOPBACK,
    STARTER_VARIABLE,
    TOKEN_VARIABLE,
    Options,
    Stock,
    TimeoutLike,
    announce_once,
    backend_of,
    config_from_address,
    current_group,
    facts_of,
    init_group,
    init_single_rank,
    job_token,
    lifetime_of,
    log,
    make_current,
    new_token,
    refuse_unknown,
    require_consistent_numbers,
    tell_progress_by,
    warn_if_untested,
)
from anyreduce_lightning._packages import Package, package_of

_DEAD_VARIABLE = "PL_TORCH_DISTRIBUTED_BACKEND"
_AnyStrategy: Any = object

# As with stock DDP, the group outlives fit(): users go on to test(), save, or make another Trainer.
# It is kept here and not on the strategy, which Lightning pickles.
_opened: Group | None = None
_request: object = None


class BaseStrategy(_AnyStrategy):  # type: ignore[misc]
    """It comes before one of Lightning's strategies in the MRO, which finds the group open."""

    _stock: ClassVar[str]  # The name of Lightning's class.
    _plan: Plan | None = None

    @property
    def plan(self) -> Plan:
        """Where each rank runs, which backend was chosen, and why."""
        if self._plan is None and self._is_single_device:
            return init_single_rank(self._options, facts_of(self.root_device)).plan
        if self._plan is None:
            raise AnyReduceError(
                "There is no plan yet: the ranks make it when they start. Read it in a setup() "
                "hook, or after fit(), validate(), test(), predict() or Fabric's launch()."
            )
        return self._plan

    def setup_environment(self) -> None:
        # The reverse of stock's order: the probe should come before this process's CUDA context.
        self._make_plan()
        if not self._package.is_fabric:  # So that ranks that disagree say how far each has come.
            strategy = weakref.ref(self)
            tell_progress_by(lambda: _describe_progress(strategy()))
        super().setup_environment()

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._is_single_device and (group := current_group()):
            vote = torch.tensor(bool(decision), device="cpu")
            return bool(group.all_reduce(vote, "min" if all else "max"))
        if self._is_single_device or not dist.is_available():
            return decision
        return bool(super().reduce_boolean_decision(decision, all))

    @property
    def _package(self) -> Package:
        return package_of(self)

    @property
    def _is_single_device(self) -> bool:
        """Whether this runs as Lightning's strategy for one device does, with no group."""
        return False

    def _set_options(self, backend: str, reduction: str, timeout: TimeoutLike) -> None:
        self._options = Options.parse(backend, reduction, timeout)
        warn_if_untested(self._package.dependency)

    def _refuse_unknown(self, options: dict[str, Any], more: Iterable[str] = ()) -> None:
        """Allow the options of Lightning's class, and `more` for its **kwargs."""
        name = "AnyReduce" + self._stock.removeprefix("DDP")
        if options.get("process_group_backend"):  # LightningCLI passes its default, None.
            raise OptionError(
                f"{name} has no option 'process_group_backend'. "
                f"Use backend={options['process_group_backend']!r}."
            )
        inherited = [each for each in self._stock_signature().parameters if each != "kwargs"]
        refuse_unknown(options, dict.fromkeys(("backend", "reduction", *inherited, *more)), name)

    def _stock_signature(self) -> inspect.Signature:
        return inspect.signature(getattr(self._package.module("strategies"), self._stock))

    def _configure_launcher(self) -> None:
        """Take stock's launcher, which runs the script again for each rank."""
        # Ranks inherit these. Those of other nodes, or of another launcher, would not.
        if not self.cluster_environment.creates_processes_externally:
            os.environ[STARTER_VARIABLE] = str(os.getpid())
            if self.num_nodes == 1:
                os.environ[TOKEN_VARIABLE] = job_token() or new_token()
        super()._configure_launcher()
        if self._launcher:
            self._launcher.is_for_anyreduce = True

    def _make_plan(self) -> None:
        plan = self.plan if self._is_single_device else self._join()
        if self.is_global_zero and plan != self._plan:
            announce_once(plan)
            self._note_what_has_no_effect()
        self._plan = plan

    def _join(self) -> Plan:
        """Return the plan of this process's group, opening one unless a fitting one is open."""
        global _opened, _request
        if self._package.is_fabric:
            self._set_world_ranks()
        else:
            self.set_world_ranks()
        # Alike on all ranks, so all reopen or none.
        request = self._options, self.world_size, tuple(self.parallel_devices)
        if _opened and (_opened is not current_group() or request != _request):
            lifetime_of(_opened).leave()
            _opened = None

        if group := current_group():
            lifetime_of(group).note_failure(None)
            plan = group.plan
        elif dist.is_available() and dist.is_initialized():
            plan = _describe_default_group(self.root_device)
        else:
            _opened, _request = self._open_group(), request
            return _opened.plan
        _require_fit(plan, self._options, self.world_size)
        return plan

    def _open_group(self) -> Group:
        config = config_from_address(
            self.global_rank,
            self.world_size,
            self.cluster_environment.main_address,
            self.cluster_environment.main_port,
            local_world_size=self.num_processes,
            timeout=self._options.timeout,
        )
        config = dataclasses.replace(config, has_exited=config.has_exited or self._has_exited)
        group = init_group(
            self._options, lambda: facts_of(self.root_device), config, monitored=True
        )
        # A multiprocessing child has a parent to end it, and may exit with no goodbye.
        if multiprocessing.parent_process() is None:
            # On one host, a launcher watches the others, and can tell a crash from os._exit(0).
            deaths = group.rank != 0 or config.address != LOOPBACK
            backend_of(group).monitor.start_watchdog(deaths=deaths)
        return group

    def _has_exited(self, rank: int) -> bool:
        """Whether a rank that this process has started has ended without an error."""
        of_scripts = self._package.module("strategies.launchers")._SubprocessScriptLauncher
        started = self._launcher.procs if isinstance(self._launcher, of_scripts) else ()
        position = rank - self.global_rank - 1
        return bool(0 <= position < len(started) and started[position].poll() == 0)

    def _note_what_has_no_effect(self) -> None:
        if value := os.environ.get(_DEAD_VARIABLE):
            log.warning(
                f"anyreduce: {_DEAD_VARIABLE}={value} does nothing: Lightning dropped it in 1.8. "
                "Unset it. To name a backend, set ANYREDUCE_BACKEND."
            )
        if (
            self._is_single_device
            and self.cluster_environment
            and self.cluster_environment.world_size() > 1
        ):
            log.warning(
                f"anyreduce: the launcher started {self.cluster_environment.world_size()} ranks, "
                "but one device was asked for, so this process runs on its own. To join them, "
                "set devices and num_nodes."
            )


def _describe_default_group(device: torch.device) -> Plan:
    """Make a Plan for a group that the program opened itself, which we use as stock DDP does."""
    own = facts_of(device)
    make_current(device)
    dist.all_gather_object(ranks := [own] * dist.get_world_size(), own)
    require_consistent_numbers(ranks)
    served = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    backend = served.get(device.type, str(dist.get_backend())).removeprefix("anyreduce_")
    if backend == "nccl":
        return Plan(backend, "native", tuple(ranks))
    return Plan(backend, "cpu", tuple(ranks), {"nccl": "a process group was open already"})


def _require_fit(plan: Plan, options: Options, world_size: int) -> None:
    asked = options.with_environment()
    if len(plan.ranks) != world_size:
        problem = f"{world_size} ranks were asked for, but it has {len(plan.ranks)}"
    elif asked.backend not in ("auto", plan.backend):
        problem = f'backend="{asked.backend}" was asked for, but it uses {plan.backend}'
    elif asked.reduction not in ("auto", plan.reduction):
        problem = f'reduction="{asked.reduction}" was asked for, but it uses {plan.reduction}'
    else:
        return
    raise BackendError(
        f"A process group is open already. {problem}.\n"
        "Ask for the same in both places, or leave it to the strategy to open the group."
    )


def _describe_progress(strategy: Any) -> str:
    if strategy is None or strategy.lightning_module is None:
        return ""
    trainer = strategy.lightning_module._trainer
    if not (loop := trainer and trainer._active_loop):
        return ""
    done = (loop.epoch_loop if loop is trainer.fit_loop else loop).batch_progress.current.completed
    return f"{trainer.state.stage.value}, epoch {trainer.current_epoch}, batches done: {done}"


def infinite_barrier(stock: Stock) -> Any:
    """Return a barrier with no timeout, which waits when called and at the end of its block."""
    wait = backend_of(group).untimed_barrier() if (group := current_group()) else None
    return _waiting_at_the_end(wait) if wait else stock()


@contextlib.contextmanager
def _waiting_at_the_end(wait: Callable[[], object]) -> Iterator[Callable[[], object]]:
    yield wait
    wait()  # Not after an exception, or the others would go on, and fail for want of the data.
