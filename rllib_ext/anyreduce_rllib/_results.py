"""Makes the "anyreduce" entry of each training result."""

from typing import Any

from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce import Plan
from anyreduce_rllib._learner import take_timings
from anyreduce_rllib._settings import Settings
from anyreduce_rllib._upstream.learner_manager import ask_each


def report(learners: LearnerGroup, plan: Plan, restarts: int) -> dict[str, Any]:
    device = plan.ranks[0].device
    return {
        "device": device,
        "backend": plan.backend,
        "communication_share": _communication_share(learners) if len(plan.ranks) > 1 else 0.0,
        "restarts": restarts,
        # TensorBoard takes only numbers, so there the words go into the name.
        "learners": {device.partition(":")[0]: {plan.backend: len(plan.ranks)}},
    }


def _communication_share(learners: LearnerGroup) -> float:
    timings = ask_each(learners, take_timings, Settings.of(learners.config).options.timeout)
    communicating, updating = map(sum, zip(*timings, strict=True))
    return float(communicating / updating) if updating else 0.0
