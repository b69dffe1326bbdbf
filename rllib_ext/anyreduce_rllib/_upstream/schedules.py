"""Where a Learner keeps torch's schedulers and grad scalers, and the times of target updates."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from anyreduce_rllib._extra_state import saved_if_possible

# DQN's and SAC's, and APPO's. Older Rays keep them in the metrics, which stock saves.
_TARGET_UPDATES = ("last_update_ts_by_mid", "_last_update_ts_by_mid")


def scheduler_classes(learner: Any, optimizer: str) -> list[Any]:
    classes = learner._lr_scheduler_classes or []
    module_id = learner._optimizer_name_to_module[optimizer]
    return list(classes.get(module_id, []) if isinstance(classes, dict) else classes)


def schedulers(learner: Any, optimizer: str) -> list[Any]:
    module_id = learner._optimizer_name_to_module[optimizer]
    return list(learner._lr_schedulers.get(module_id, {}).get(optimizer, []))


def scheduler_steps(learner: Any, optimizer: str, states: list[Any] | None) -> int | None:
    """Return how often schedulers had stepped, or None if there were none."""
    if states is not None:
        return states[0].get("last_epoch", learner._weights_seq_no) if states else None
    # None were saved. They step once for each update.
    was_scheduled = "initial_lr" in learner._named_optimizers[optimizer].param_groups[0]
    return learner._weights_seq_no if was_scheduled else None


def renew_schedulers(learner: Any, optimizer: str, *, wanted: bool) -> list[Any]:
    """Make them, as stock would at the first step, or else leave that to it."""
    module_id = learner._optimizer_name_to_module[optimizer]
    classes = scheduler_classes(learner, optimizer) if wanted else []
    made = [each(learner._named_optimizers[optimizer]) for each in classes]
    of_module = learner._lr_schedulers.pop(module_id, {})
    of_module.pop(optimizer, None)
    if of_module := of_module | ({optimizer: made} if made else {}):
        learner._lr_schedulers[module_id] = of_module
    return made


def save_counters(learner: Any) -> dict[str, Any]:
    scalers = learner._grad_scalers or {}
    states = {
        module_id: saved_if_possible("a grad scaler", functools.partial(_scaler_state, each))
        for module_id, each in scalers.items()
    }
    return {"target_updates": dict(_target_updates(learner)), "grad_scalers": states}


def load_counters(learner: Any, saved: Mapping[str, Any]) -> None:
    if "target_updates" in saved:
        _target_updates(learner).clear()
        _target_updates(learner).update(saved["target_updates"])
    if learner._grad_scalers is not None and "grad_scalers" in saved:
        learner._grad_scalers.clear()
        for module_id, state in saved["grad_scalers"].items():
            scaler = learner._grad_scalers[module_id]
            if state and _has_state_dict(scaler):  # That of a disabled scaler is empty.
                scaler.load_state_dict(state)
            elif state:
                vars(scaler).update(copy.deepcopy(state))


def _has_state_dict(scaler: object) -> bool:
    """RLlib asks only scale(), get_scale(), step() and update() of a scaler."""
    return hasattr(scaler, "state_dict") and hasattr(scaler, "load_state_dict")


def _scaler_state(scaler: Any) -> Any:
    return scaler.state_dict() if _has_state_dict(scaler) else vars(scaler)


def _target_updates(learner: Any) -> dict[str, int]:
    return next((getattr(learner, name) for name in _TARGET_UPDATES if hasattr(learner, name)), {})
