"""Saves how far a Learner's schedules have come, and applies settings that have changed since.

Stock loses the first. It also loads an optimizer's old settings over those of the new config.
"""

import copy
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.schedules.scheduler import Scheduler
from torch.optim import Optimizer

from anyreduce_rllib._learner.coefficients import ENTROPY_SCHEDULERS
from anyreduce_rllib._learner.modules import name_of, optimizers_in_order
from anyreduce_rllib._stored_state import saved_if_possible

Saved = dict[str, Any]


class Schedules:
    """A Learner's learning rates, entropy coefficients, target updates and grad scalers."""

    def __init__(self, learner: Any) -> None:
        self._learner = learner
        self._timestep: int | None = None  # Of the last update.
        self._configured: dict[str, list[Saved]] = {}  # Each optimizer's groups, as registered.
        self._unrecorded: set[str] = set()  # Optimizers from stock, or from release 0.1.0.

    def on_register(self, optimizer: Optimizer, lr_or_lr_schedule: object) -> None:
        name = name_of(self._learner, optimizer)
        own_lr = {} if lr_or_lr_schedule is None else {"lr": lr_or_lr_schedule}
        self._configured[name] = [group | own_lr for group in optimizer.param_groups]

    def on_update(self, timesteps: Mapping[str, Any]) -> None:
        self._timestep = int(timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0))

    def save(self) -> Saved:
        optimizers = {
            name: self._record_of(name) | {"schedulers": self._save_schedulers(name)}
            for name in self._optimizers()
        }
        scalers = self._learner._grad_scalers or {}
        return {
            "timestep": self._timestep,
            "optimizers": optimizers,
            "target_updates": dict(_target_updates(self._learner)),
            "grad_scalers": {name: _save_scaler(each) for name, each in scalers.items()},
        }

    def load(self, saved: Mapping[str, Any], optimizers: Mapping[str, object]) -> None:
        """Call this once stock has loaded the state of `optimizers`."""
        if "target_updates" in saved:
            _target_updates(self._learner).clear()
            _target_updates(self._learner).update(saved["target_updates"])
        if "grad_scalers" in saved and self._learner._grad_scalers is not None:
            _load_scalers(self._learner._grad_scalers, saved["grad_scalers"])
        self._go_to(saved.get("timestep"))
        records = saved.get("optimizers", {})
        loaded = self._optimizers().keys() & optimizers.keys()
        self._unrecorded = loaded - records.keys()
        for name in loaded:
            self._resume(name, records.get(name) or self._record_of(name))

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
        if (entropy := vars(self._learner).get(ENTROPY_SCHEDULERS)) is not None:
            for module_id in self._learner.module.keys():  # noqa: SIM118
                entropy[module_id].update(timestep=timestep or 0)

    def _record_of(self, name: str, groups: list[Saved] | None = None) -> Saved:
        return {
            "configured": list(map(_settings_of, groups or self._configured[name])),
            "scheduler_classes": _describe(_scheduler_classes(self._learner, name)),
        }

    def _resume(self, name: str, record: Mapping[str, Any]) -> None:
        groups, configured = self._optimizers()[name].param_groups, self._configured[name]
        classes = _describe(_scheduler_classes(self._learner, name))
        lr_has_changed = record["scheduler_classes"] != classes
        for group, was, now in zip(groups, record["configured"], configured, strict=False):
            changed = {key for key in now.keys() & was.keys() if _describe(now[key]) != was[key]}
            lr_has_changed |= "lr" in changed
            group.update({key: now[key] for key in changed - {"lr"}})

        states = record.get("schedulers")
        steps = self._steps_so_far(name, states)
        loaded = [dict(group) for group in groups]
        if lr_has_changed:
            # RLlib's own schedule stands still where there are schedulers of torch's.
            timestep = 0 if classes else self._timestep or 0
            for group, now in zip(groups, configured, strict=False):
                group.pop("initial_lr", None)
                group["lr"] = Scheduler(now["lr"]).update(timestep=timestep)
        schedulers = _renew_schedulers(self._learner, name, wanted=steps is not None)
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

    def _steps_so_far(self, name: str, states: list[Any] | None) -> int | None:
        """Return how often schedulers had stepped, or None if there were none."""
        updates: int = self._learner._weights_seq_no
        if states is not None:
            return states[0].get("last_epoch", updates) if states else None
        # None were saved. They step once for each update.
        return updates if "initial_lr" in self._optimizers()[name].param_groups[0] else None

    def _save_schedulers(self, name: str) -> list[Any] | None:
        schedulers = _schedulers(self._learner, name)
        return saved_if_possible("a scheduler", lambda: [each.state_dict() for each in schedulers])


def make_missing_schedulers(learner: Any, optimizers: Iterable[str]) -> None:
    """Where a module has several optimizers, stock would make theirs anew at every step."""
    for name in optimizers if learner._lr_scheduler_classes else ():
        if not _schedulers(learner, name):
            _renew_schedulers(learner, name, wanted=True)


def _scheduler_classes(learner: Any, optimizer: str) -> list[Any]:
    classes = learner._lr_scheduler_classes or []
    module_id = learner._optimizer_name_to_module[optimizer]
    return list(classes.get(module_id, []) if isinstance(classes, dict) else classes)


def _schedulers(learner: Any, optimizer: str) -> list[Any]:
    module_id = learner._optimizer_name_to_module[optimizer]
    return list(learner._lr_schedulers.get(module_id, {}).get(optimizer, []))


def _renew_schedulers(learner: Any, optimizer: str, *, wanted: bool) -> list[Any]:
    """Make them, as stock would at the first step, or else leave that to it."""
    module_id = learner._optimizer_name_to_module[optimizer]
    classes = _scheduler_classes(learner, optimizer) if wanted else []
    made = [each(learner._named_optimizers[optimizer]) for each in classes]
    of_module = learner._lr_schedulers.pop(module_id, {})
    of_module.pop(optimizer, None)
    if of_module := of_module | ({optimizer: made} if made else {}):
        learner._lr_schedulers[module_id] = of_module
    return made


def _save_scaler(scaler: Any) -> Any:
    get_state = scaler.state_dict if _has_state_dict(scaler) else lambda: vars(scaler)
    return saved_if_possible("a grad scaler", get_state)


def _load_scalers(scalers: dict[str, Any], states: Mapping[str, Any]) -> None:
    scalers.clear()
    for module_id, state in states.items():
        scaler = scalers[module_id]
        if state and _has_state_dict(scaler):  # That of a disabled scaler is empty.
            scaler.load_state_dict(state)
        elif state:
            vars(scaler).update(copy.deepcopy(state))


def _has_state_dict(scaler: object) -> bool:
    """RLlib asks only scale(), get_scale(), step() and update() of a scaler."""
    return hasattr(scaler, "state_dict") and hasattr(scaler, "load_state_dict")


def _target_updates(learner: object) -> dict[str, int]:
    """DQN's and SAC's, or APPO's. Older Rays keep them in the metrics, which stock saves."""
    own = vars(learner)
    found: dict[str, int] = own.get("last_update_ts_by_mid", own.get("_last_update_ts_by_mid", {}))
    return found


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
