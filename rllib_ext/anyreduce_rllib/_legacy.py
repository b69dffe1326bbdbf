"""The names that stored files hold, where the code has moved since. Nothing else may use them."""

from typing import Any

from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from anyreduce._adapter import OldModule
from anyreduce_rllib import _learner
from anyreduce_rllib._driver.algorithm import on_algorithm_init, on_train_result
from anyreduce_rllib._learner.metrics import drop_empty_td_errors
from anyreduce_rllib._learner.mixin import AnyReduceLearner, with_anyreduce
from anyreduce_rllib._learner.modules import Modes
from anyreduce_rllib._learner.schedules import Schedules
from anyreduce_rllib._learner.step import SteppingLearner
from anyreduce_rllib._learner.sync import LearnerSync


class _Discarded:
    """What an old LearnerSync held, and makes afresh as it is loaded."""


class _OldLearnerSync(LearnerSync):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only a lone learner can be pickled, so no update was under way with others."""
        added = {"schedules": Schedules(state["_learner"]), "modes": Modes(state["_learner"])}
        gone = ("_lockstep", "_collectives", "_uneven_shards", "_is_replacement")
        vars(self).update(added | {name: state[name] for name in state if name not in gone})
        self._use(self.group)
        self.__class__ = LearnerSync  # type: ignore[assignment]


class _OldMetricHooks(TorchLearner):
    def _anyreduce_log_the_rest(self) -> None:
        """Only named, and never called."""


def _old(module: str, **members: object) -> None:
    OldModule(f"anyreduce_rllib.{module}", **members)


# Every Learner's checkpoint names these two classes, and a new one does so as release 0.1.0 did.
vars(_learner).update(AnyReduceLearner=AnyReduceLearner)
_old("_stepping", SteppingLearner=SteppingLearner)
AnyReduceLearner.__module__ = "anyreduce_rllib._learner"
SteppingLearner.__module__ = "anyreduce_rllib._stepping"

# Up to release 0.2.0, a remote learner's checkpoint named these classes' methods. None is called.
_methods = with_anyreduce(TorchLearner)
_old("_upstream")
_old("_upstream.learner", LearnerHooks=_methods, _drop_empty_td_errors=drop_empty_td_errors)
_old("_upstream.metrics", MetricHooks=_OldMetricHooks)
_old("_upstream.minibatches", MinibatchHooks=_methods)
_old("_upstream.step", StepHooks=_methods)

# Up to release 0.2.0, a Tune trial's checkpoint held bytecode that calls these.
_old("_hooks", _amend=on_algorithm_init, _report=on_train_result)

# A whole Learner that release 0.1.0 pickled, and one that 0.2.0 did.
_old("_teamwork", Teamwork=_OldLearnerSync)
_old("_lockstep", Lockstep=_Discarded, _Next=int)
_old("_sync", LearnerSync=_OldLearnerSync)
_old("_schedules", Schedules=Schedules)
_old("_shares", Shares=_Discarded)
_old("_update", UpdateSync=_Discarded)
_old("_uneven_shards", UnevenShards=_Discarded, _Next=int)
