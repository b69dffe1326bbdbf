"""Where a Learner keeps torch's schedulers and grad scalers, and the times of target updates."""

from collections.abc import Mapping
from typing import Any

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
    # None were saved. They step once for each update, where a module has one optimizer.
    alone = len(learner._module_optimizers[learner._optimizer_name_to_module[optimizer]]) == 1
    was_scheduled = "initial_lr" in learner._named_optimizers[optimizer].param_groups[0]
    return learner._weights_seq_no if alone and was_scheduled else None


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
    return {
        "target_updates": dict(_target_updates(learner)),
        "grad_scalers": {module_id: each.state_dict() for module_id, each in scalers.items()},
    }


def load_counters(learner: Any, saved: Mapping[str, Any]) -> None:
    if "target_updates" in saved:
        _target_updates(learner).clear()
        _target_updates(learner).update(saved["target_updates"])
    if learner._grad_scalers is not None:
        for module_id, state in saved.get("grad_scalers", {}).items():
            if state:  # That of a disabled scaler is empty.
                learner._grad_scalers[module_id].load_state_dict(state)


def _target_updates(learner: Any) -> dict[str, int]:
    return next((getattr(learner, name) for name in _TARGET_UPDATES if hasattr(learner, name)), {})
