"""Brings the learners' weights to a lone local env runner, as DQN and SAC do after each step.

Stock first puts them in Ray's object store, for remote runners that do not exist.
"""

from collections.abc import Mapping
from typing import Any

from ray.rllib.core import COMPONENT_LEARNER, COMPONENT_RL_MODULE
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from anyreduce._adapter import Stock, replace
from anyreduce_rllib._fast.paths import FastPaths, require_alike

_SOURCE = "from_worker_or_learner_group"
_KNOWN = {_SOURCE, "policies", "inference_only"}


def sync_local_weights(paths: FastPaths, stock: Stock, given: Mapping[str, Any]) -> None:
    """`paths` are those of the group of runners."""
    runner = paths.owner.local_env_runner
    learners: Any = given.get(_SOURCE)

    def weights() -> dict[str, Any]:
        parts, ids = [f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"], given.get("policies")
        parts = parts if ids is None else [f"{parts[0]}/{module_id}" for module_id in ids]
        state = learners.get_state(parts, inference_only=given.get("inference_only", False))
        kept = state[COMPONENT_LEARNER].keys() & {COMPONENT_RL_MODULE, WEIGHTS_SEQ_NO}
        return {name: state[COMPONENT_LEARNER][name] for name in kept}

    def stocks() -> Any:
        sent: list[Any] = []
        with replace(runner, "set_state", sent.append):
            stock(**given)
        return sent

    def prove() -> None:
        require_alike(lambda: [weights()], stocks)

    is_known = (
        all(name in _KNOWN or value is None for name, value in given.items())
        and isinstance(learners, LearnerGroup)
        and learners.is_local
        and not paths.owner.num_remote_workers()
    )
    if is_known and paths.allows("weights", [None], prove):
        runner.set_state(weights())
    else:
        stock(**given)
