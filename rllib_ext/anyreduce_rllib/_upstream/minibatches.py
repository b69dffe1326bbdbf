"""Has all learners take as many minibatches as the one with the most, also one with no data.

Ray 2.61 agrees on their number itself, but leaves out a module that some learner has no data for.
Older Rays agree on nothing.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator, MiniBatchDummyIterator

from anyreduce import Group
from anyreduce._adapter import Stock, patch, require_attributes
from anyreduce_rllib._compat import HAS_TRAINING_DATA
from anyreduce_rllib._episodes import WholeBatch, keep_own_rows

require_attributes(Learner, "_set_slicing_by_batch_id")

AGREES_ON_UPDATES = hasattr(Learner, "_sync_update_plan")

if TYPE_CHECKING:
    _Learner = TorchLearner
else:
    _Learner = object  # A mixin: the user's class comes after it.


class MinibatchHooks(_Learner):
    _anyreduce: Any  # A LearnerSync, whose module imports this one.
    _anyreduce_minibatches = 0

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        batch = super()._make_batch_if_necessary(training_data)  # type: ignore[no-untyped-call]
        if isinstance(training_data.episodes, WholeBatch):
            self._anyreduce_keep_own_rows(batch)
        if self._anyreduce.has_peers and not AGREES_ON_UPDATES and batch is not None:
            batch.policy_batches = _NeverEmpty(batch.policy_batches)
        return batch

    def _anyreduce_keep_own_rows(self, batch: Any) -> None:
        keep_own_rows(batch, self._anyreduce.group.rank, self._anyreduce.group.world_size)

    if not HAS_TRAINING_DATA:
        _anyreduce_has_whole_batch = False

        def _update_from_batch_or_episodes(self, *, batch: Any = None, **options: Any) -> Any:
            if self._anyreduce.has_peers and getattr(batch, "policy_batches", None) == {}:
                batch.policy_batches = _NeverEmpty()
            self._anyreduce_has_whole_batch = isinstance(options.get("episodes"), WholeBatch)
            stock = super()._update_from_batch_or_episodes  # type: ignore[misc]
            return stock(batch=batch, **options)

        def _log_steps_trained_metrics(self, batch: Any) -> None:
            """On these Rays, this is the first to be given what the connectors made."""
            if self._anyreduce_has_whole_batch:
                self._anyreduce_keep_own_rows(batch)
            super()._log_steps_trained_metrics(batch)

    def _set_slicing_by_batch_id(self, batch: Any, *, value: bool) -> Any:
        """On every Ray, this is given the whole shard just before it is cut into minibatches."""
        if value and self._anyreduce.has_peers:
            batch.policy_batches = dict(batch.policy_batches)
            self._anyreduce.update.on_shard(batch.policy_batches)
            if not AGREES_ON_UPDATES:
                batch._anyreduce_agree = self._anyreduce.update.agree_on_minibatches
        return super()._set_slicing_by_batch_id(batch, value=value)

    def _sync_update_plan(self, plan: Any) -> Any:
        """Agree on the minibatches. Stock cannot without torch.distributed."""
        if not self._anyreduce.has_peers:
            return plan
        if self.config.never_skip_update:  # The user wants an error for missing data.
            return _largest(plan, self._anyreduce.group)
        own = plan._replace(
            skip=plan.skip and any(plan.modules_with_data),
            modules_without_data=(False,) * len(plan.modules_without_data),
        )
        agreed = _largest(own, self._anyreduce.group)
        self._anyreduce_minibatches = agreed.num_minibatches
        return agreed._replace(skip=agreed.skip or not any(agreed.modules_with_data))

    def _create_iterator_if_necessary(self, **kwargs: Any) -> Any:
        """Repeat an empty batch for each epoch. Stock takes its size of 0 to mean one epoch."""
        minibatches = super()._create_iterator_if_necessary(**kwargs)
        if isinstance(minibatches, MiniBatchDummyIterator) and kwargs.get("num_epochs", 1) > 1:
            return list(minibatches) * max(self._anyreduce_minibatches, 1)
        return minibatches

    def _log_metrics(self, batch: Any) -> None:
        if batch.policy_batches:  # Stock would warn.
            super()._log_metrics(batch)


class _NeverEmpty(dict[str, Any]):
    """Keeps Ray 2.43 to 2.60 from leaving an update that the other learners are in."""

    def __bool__(self) -> bool:
        return True

    def values(self) -> Any:
        """Ray 2.43 looks at the first, to see whether the batch holds tensors."""
        return super().values() or [SampleBatch(obs=torch.empty(0))]


def even_out_minibatches() -> None:
    @patch(MiniBatchCyclicIterator, "__init__")
    def init(stock: Stock, iterator: object, batch: Any, **options: Any) -> None:
        agree: Callable[[int], int] | None = vars(batch).pop("_anyreduce_agree", None)
        if agree:
            # The driver's number takes each module's samples to be spread evenly.
            size, epochs = options["minibatch_size"], options["num_epochs"]
            needed = [_to_cover(each, size, epochs) for each in batch.policy_batches.values()]
            options["num_total_minibatches"] = agree(max([1, *needed]))
        stock(iterator, batch, **options)


def _to_cover(batch: SampleBatch, size: int, epochs: int) -> int:
    if not batch._slice_seq_lens_in_B:
        return math.ceil(epochs * len(batch) / size)
    sequences = len(batch[SampleBatch.SEQ_LENS])
    return math.ceil(epochs * sequences / max(int(sequences * size / len(batch)), 1))


def _largest(plan: Any, group: Group) -> Any:
    """Return the maximum over the learners, of each field."""
    fields = [field if isinstance(field, tuple) else (field,) for field in plan]
    numbers = torch.tensor([int(number) for field in fields for number in field], device="cpu")
    most = iter(group.all_reduce(numbers, "max").tolist())

    def agreed(own: Any) -> Any:
        return tuple(map(agreed, own)) if isinstance(own, tuple) else type(own)(next(most))

    return type(plan)(*map(agreed, plan))
