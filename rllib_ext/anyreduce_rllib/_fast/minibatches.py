"""Has stock's iterator slice and shuffle row numbers, and gathers each minibatch by them.

Stock shuffles a copy of the whole batch in each epoch, and takes every column apart twice for a
minibatch. As in stock, a minibatch is a copy, which a loss may change.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator
from torch import Tensor

from anyreduce._adapter import Stock
from anyreduce_rllib._compat import UPDATE_METHODS
from anyreduce_rllib._fast.batches import map_leaves
from anyreduce_rllib._fast.known import is_overridden
from anyreduce_rllib._fast.paths import ACTIVE, require_alike

IS_PRIVATE = "_anyreduce_is_private"  # Set on a batch that no caller holds.
_NUMBERS, _SEQ_LENS = "anyreduce_rows", SampleBatch.SEQ_LENS
_ROWS_IN_A_PROOF = 4
_LOOP = "_create_iterator_if_necessary", *UPDATE_METHODS


def iterate(stock: Stock, iterator: Any) -> Any:
    paths, batches = ACTIVE.get(), iterator._batch.policy_batches
    # A loop of the user's may change the whole batch between two minibatches.
    is_stocks_loop = paths and not is_overridden(paths.owner.__class__, *_LOOP)
    if paths and is_stocks_loop and batches and all(map(_is_plain, batches.values())):
        cases = [(module_id, frozenset(batch)) for module_id, batch in batches.items()]
        if paths.allows("minibatches", cases, lambda: _prove(stock, batches)):
            return _gathering(stock, iterator)
    return stock(iterator)


def _is_plain(batch: Any) -> bool:
    if type(batch) is not SampleBatch or batch.time_major or batch.get_interceptor:
        return False
    return batch._slice_seq_lens_in_B == (_SEQ_LENS in batch) and len(batch) > 0


def _gathering(stock: Stock, iterator: Any) -> Iterator[MultiAgentBatch]:
    whole = iterator._batch
    tables = {module_id: _Table(batch) for module_id, batch in whole.policy_batches.items()}
    numbered = {module_id: table.numbered for module_id, table in tables.items()}
    iterator._batch = MultiAgentBatch(numbered, whole.count)
    for minibatch in stock(iterator):
        for module_id, rows in minibatch.policy_batches.items():
            tables[module_id].fill(rows, rows)
        yield minibatch
    iterator._batch = whole
    if not getattr(whole, IS_PRIVATE, False):  # Stock leaves it shuffled, for the next update.
        for module_id, table in tables.items():
            table.fill(whole.policy_batches[module_id], table.numbered)


class _Table:
    """One module's batch.

    Attributes:
        numbered: The batch, with the rows' numbers in place of the columns of tensors.
    """

    def __init__(self, batch: SampleBatch) -> None:
        rows = len(batch.get(_SEQ_LENS, batch))
        self._names = list(batch)
        self._tensors = {
            name: column
            for name, column in batch.items()
            if name != _SEQ_LENS and _has_rows_of_tensors(column, rows)
        }
        self._device = next((each.device for each in tree.flatten(self._tensors)), None)
        rest = {name: batch[name] for name in batch if name not in self._tensors}
        if isinstance(lengths := rest.get(_SEQ_LENS), Tensor):
            rest[_SEQ_LENS] = lengths.cpu()  # Stock reads each of them.
        self.numbered = SampleBatch()
        vars(self.numbered).update(copy.deepcopy(vars(batch)))
        dict.update(self.numbered, {_NUMBERS: np.arange(rows), **rest})

    def fill(self, batch: SampleBatch, numbered: SampleBatch) -> None:
        """Give `batch` every column, for the rows that `numbered` has."""
        columns = dict(numbered.items())
        numbers = torch.from_numpy(columns[_NUMBERS])
        if self._device and self._device.type == "cuda":  # From pageable memory, a copy may wait.
            numbers = numbers.pin_memory().to(self._device, non_blocking=True)

        def gather(column: Tensor) -> Tensor:
            return column.index_select(0, numbers.to(column.device))

        columns |= map_leaves(gather, self._tensors)
        dict.clear(batch)
        dict.update(batch, {name: columns[name] for name in self._names})


def _has_rows_of_tensors(column: Any, rows: int) -> bool:
    return all(
        isinstance(each, Tensor) and each.shape[:1] == (rows,) for each in tree.flatten(column)
    )


def _prove(stock: Stock, batches: dict[str, SampleBatch]) -> None:
    def first_rows(batch: Any, iterate: Any) -> list[Any]:
        small = batch[:_ROWS_IN_A_PROOF]
        small.zero_padded = batch.zero_padded
        small._slice_seq_lens_in_B = batch._slice_seq_lens_in_B
        iterator = MiniBatchCyclicIterator(
            MultiAgentBatch({"only": small}, len(small)),
            minibatch_size=len(small) + 1,  # So that each minibatch spans a shuffle.
            shuffle_batch_per_epoch=True,
            num_total_minibatches=3,
        )
        found = [each.policy_batches["only"] for each in iterate(iterator)]
        return [(each.count, {**each, SampleBatch.INFOS: None}) for each in found]

    require_alike(
        lambda: [first_rows(each, lambda it: _gathering(stock, it)) for each in batches.values()],
        lambda: [first_rows(each, stock) for each in batches.values()],
        draws_on=torch.device("cpu"),
    )
