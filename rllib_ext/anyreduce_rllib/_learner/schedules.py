"""Saves how far a Learner's schedules have come, and applies settings that have changed since.

Stock loses the first. It also loads an optimizer's old settings over those of the new config.
"""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch.optim import Optimizer

from anyreduce_rllib._extra_state import saved_if_possible
from anyreduce_rllib._upstream import schedules as upstream
from anyreduce_rllib._upstream.learner import optimizers_in_order

Saved = dict[str, Any]


class Schedules:
    """A Learner's learning rates, entropy coefficients, target updates and grad scalers."""

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._timestep: int | None = None  # Of the last update.
        self._configured: dict[str, list[Saved]] = {}  # Each optimizer's groups, as registered.
        self._unrecorded: set[str] = set()  # Optimizers from stock, or from release 0.1.0.

    def on_register(self, optimizer: Optimizer, lr_or_lr_schedule: object) -> None:
        name = next(
            k for k, each in optimizers_in_order(self._learner).items() if each is optimizer
        )
        own_lr = {} if lr_or_lr_schedule is None else {"lr": lr_or_lr_schedule}
        self._configured[name] = [group | own_lr for group in optimizer.param_groups]

    def on_update(self, timesteps: Mapping[str, Any]) -> None:
        self._timestep = int(timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))

    def save(self) -> Saved:
        optimizers = {
            name: {
                **self._record_of(name, self._configured[name]),
                "schedulers": _save_schedulers(upstream.schedulers(self._learner, name)),
            }
            for name in self._optimizers()
        }
        counters = upstream.save_counters(self._learner)
        return {"timestep": self._timestep, "optimizers": optimizers, **counters}

    def load(self, saved: Mapping[str, Any], optimizers: Mapping[str, object]) -> None:
        """Call this once stock has loaded the state of `optimizers`."""
        upstream.load_counters(self._learner, saved)
        self._go_to(saved.get("timestep"))
        records = saved.get("optimizers", {})
        loaded = self._optimizers().keys() & optimizers.keys()
        self._unrecorded = loaded - records.keys()
        for name in loaded:
            self._resume(name, records.get(name) or self._record_of(name, self._configured[name]))

    def apply_config(self, timestep: int) -> None:
        """Where a checkpoint does not say what was configured, take it to be what was loaded."""
        if self._unrecorded:
            self._go_to(timestep)
        for name in self._unrecorded:
            groups = self._optimizers()[name].param_groups
            loaded = [each | {"lr": each.get("initial_lr", each["lr"])} for each in groups]
            self._resume(name, self._record_of(name, loaded))

    def _optimizers(self) -> dict[str, Any]:
        named = optimizers_in_order(self._learner).items()
        return {name: optimizer for name, optimizer in named if name in self._configured}

    def _go_to(self, timestep: int | None) -> None:
        self._timestep = timestep
        entropy = getattr(self._learner, "entropy_coeff_schedulers_per_module", None)
        if entropy is not None:
            for module_id in self._learner.module.keys():  # noqa: SIM118
                entropy[module_id].update(timestep=timestep or 0)

    def _record_of(self, name: str, configured: list[Saved]) -> Saved:
        return {
            "configured": list(map(_settings_of, configured)),
            "scheduler_classes": self._scheduler_classes(name),
        }

    def _resume(self, name: str, record: Mapping[str, Any]) -> None:
        groups, configured = self._optimizers()[name].param_groups, self._configured[name]
        lr_has_changed = record["scheduler_classes"] != self._scheduler_classes(name)
        for group, was, now in zip(groups, record["configured"], configured, strict=False):
            changed = {key for key in now.keys() & was.keys() if _describe(now[key]) != was[key]}
            lr_has_changed |= "lr" in changed
            group.update({key: now[key] for key in changed - {"lr"}})

        states = record.get("schedulers")
        steps = upstream.scheduler_steps(self._learner, name, states)
        loaded = [dict(group) for group in groups]
        if lr_has_changed:
            # RLlib's own schedule stands still where there are schedulers of torch's.
            timestep = 0 if self._scheduler_classes(name) else self._timestep or 0
            for group, now in zip(groups, configured, strict=False):
                group.pop("initial_lr", None)
                group["lr"] = Scheduler(now["lr"]).update(timestep=timestep)
        schedulers = upstream.renew_schedulers(self._learner, name, wanted=steps is not None)
        if lr_has_changed or states is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # That the optimizer has not stepped.
                for scheduler in schedulers * (steps or 0):
                    scheduler.step()
        else:
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
        if not lr_has_changed:
            for group, as_loaded in zip(groups, loaded, strict=True):
                group.update(as_loaded)

    def _scheduler_classes(self, name: str) -> list[Any]:
        return [_describe(each) for each in upstream.scheduler_classes(self._learner, name)]


def _save_schedulers(schedulers: list[Any]) -> list[Any] | None:
    return saved_if_possible("a scheduler", lambda: [each.state_dict() for each in schedulers])


def _settings_of(group: Mapping[str, Any]) -> Saved:
    return {key: _describe(value) for key, value in group.items() if not key.startswith("param")}


def _describe(value: Any) -> Any:
    """Return plain data, which is equal for settings that are."""
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, sorted(value.keywords.items())])
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)
