"""What all our strategies share: they choose a backend, open its group, and report the plan."""

import dataclasses
import inspect
import multiprocessing
import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override

from anyreduce import AnyReduceError, Group, OptionError, Plan
from anyreduce._adapter import (
    LOOPBACK,
    STARTER_VARIABLE,
    TOKEN_VARIABLE,
    Options,
    TimeoutLike,
    announce_once,
    backend_of,
    config_from_address,
    current_group,
    facts_of,
    init_group,
    init_single_rank,
    job_token,
    log,
    new_token,
    refuse_unknown,
    warn_if_untested,
)
from anyreduce_lightning._group import join
from anyreduce_lightning._upstream.hooks import Hooks

_DEAD_VARIABLE = "PL_TORCH_DISTRIBUTED_BACKEND"


class BackendChoice(Hooks):
    """It comes before one of Lightning's strategies in the MRO, which finds the group open."""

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
        self._report_progress()
        super().setup_environment()

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._is_single_device and (group := current_group()):
            vote = torch.tensor(bool(decision), device="cpu")
            return bool(group.all_reduce(vote, "min" if all else "max"))
        if self._is_single_device or not dist.is_available():
            return decision
        return bool(super().reduce_boolean_decision(decision, all))

    def _set_options(self, backend: str, reduction: str, timeout: TimeoutLike) -> None:
        self._options = Options.parse(backend, reduction, timeout)
        warn_if_untested(self._package.dependency)

    @override
    def _prepare_launch(self) -> None:
        # Ranks inherit these. Those of other nodes, or of another launcher, would not.
        if not self.cluster_environment.creates_processes_externally:
            os.environ[STARTER_VARIABLE] = str(os.getpid())
            if self.num_nodes == 1:
                os.environ[TOKEN_VARIABLE] = job_token() or new_token()

    def _make_plan(self) -> None:
        if self._is_single_device:
            plan = self.plan
        else:
            self._number_ranks()
            plan = join(
                self._options,
                self.world_size,
                self.parallel_devices,
                self.root_device,
                self._open_group,
            )
        if self.is_global_zero and plan != self._plan:
            announce_once(plan)
            self._note_what_has_no_effect()
        self._plan = plan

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

    def _refuse_unknown(self, options: dict[str, Any], stock: str, more: Iterable[str]) -> None:
        """Allow the options of Lightning's class `stock`, and `more` for its **kwargs."""
        name = "AnyReduce" + stock.removeprefix("DDP")
        if options.get("process_group_backend"):  # LightningCLI passes its default, None.
            raise OptionError(
                f"{name} has no option 'process_group_backend'. "
                f"Use backend={options['process_group_backend']!r}."
            )
        own = inspect.signature(getattr(self._package.module("strategies"), stock)).parameters
        inherited = [each for each in own if each != "kwargs"]
        refuse_unknown(options, dict.fromkeys(("backend", "reduction", *inherited, *more)), name)
