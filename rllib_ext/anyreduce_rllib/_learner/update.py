"""Keeps the learners one model through the minibatches of one update."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from anyreduce._adapter import Backend, after_backward, broadcast_all, describe_set, shared_buffers
from anyreduce_rllib import _coefficients
from anyreduce_rllib._borrowing import discarding_metrics, lend
from anyreduce_rllib._gradients import Gradients, average, parameters_of
from anyreduce_rllib._modules import torch_modules
from anyreduce_rllib._shares import Shares
from anyreduce_rllib._uneven_shards import UnevenShards
from anyreduce_rllib._upstream.learner import (
    has_custom_step,
    module_of_each_optimizer,
    optimizers_in_order,
)

_open_no_syncs = 0  # One of several learners has a process to itself.


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """Leave the gradients of a backward pass unaveraged for now, as DDP's method does."""
    global _open_no_syncs
    _open_no_syncs += 1
    try:
        yield
    finally:
        _open_no_syncs -= 1


class UpdateSync:
    """The collectives of one update, in which a learner may have no data for a module, or none.

    Attributes:
        averaged: Whether this minibatch's gradients have been averaged.
    """

    def __init__(self, learner: Any, backend: Backend, uneven_shards: UnevenShards) -> None:
        self._learner, self._backend, self._uneven_shards = learner, backend, uneven_shards
        self._has_peers = backend.world_size > 1
        self._shares = Shares(backend)
        self._trained: set[str] | None = None  # Until the first minibatch.
        self._lent: dict[str, Any] = {}
        self.averaged = self._losses_are_weighted = False

    def on_shard(self, batches: Mapping[str, Any]) -> None:
        self._shares.count_shard(batches)

    def agree_on_minibatches(self, own: int) -> int:
        return self._uneven_shards.most_minibatches(own)

    def on_minibatch(self, train: Callable[[Any], Any], minibatch: Mapping[str, Any]) -> Any:
        """Return what `train` does, or None where no learner trains."""
        self._trained = trained = self._trained or set()
        if not self._has_peers:
            trained.update(minibatch)
            self._forget_gradients(but_not=minibatch)
            return train(minibatch) if minibatch else None
        if not self._uneven_shards.may_train():
            return None
        if self._shares.gather(self._learner.module.keys(), minibatch):
            self._lend_rows(minibatch)
        if not (module_ids := self._shares.with_data()):
            return None
        trained.update(module_ids)
        rows = {**minibatch, **self._lent}
        self._forget_gradients(but_not=module_ids)
        self.averaged = self._losses_are_weighted = False
        with self._averaging_in_backward(), discarding_metrics(self._learner, self._lent):
            outcome = train({name: rows[name] for name in module_ids})
        self._share_buffers()
        _coefficients.average_running_means(self._learner, self._backend, self._shares)
        return [self._without_lent(each) for each in outcome]

    def had_no_data(self, module_id: str) -> bool:
        return self._trained is not None and module_id not in self._trained

    def weigh_losses(self, losses: dict[str, Any]) -> dict[str, Any]:
        """Weigh the gradients that come from these, which is right also for a shared encoder."""

        def weigh(weight: float, gradient: Tensor) -> Tensor:
            self._losses_are_weighted = True  # SAC makes its gradients from other losses.
            return gradient * weight

        weights = {name: self._shares.weight(name) for name in losses} if self._has_peers else {}
        if set(weights.values()) <= {1}:
            return losses
        weighted = dict(losses)
        for name, loss in losses.items():
            if isinstance(loss, Tensor) and loss.requires_grad:
                weighted[name] = own = loss.clone()  # It keeps its value, which is logged.
                own.register_hook(functools.partial(weigh, weights[name]))
        return weighted

    def average(self, gradients: Gradients) -> Gradients:
        if not self._has_peers:
            return gradients
        self.averaged = True
        return gradients | self._average(optimizers_in_order(self._learner), gradients)

    def as_one_pass(self, compute_gradients: Callable[[], Gradients]) -> Gradients:
        """Average once after these backward passes, which come in another order on each learner."""
        if not (self._has_peers and has_custom_step(self._learner.__class__)) or _open_no_syncs:
            return compute_gradients()
        with no_sync():
            gradients = compute_gradients()
        means = self._average(optimizers_in_order(self._learner), gradients)
        return {each: means.get(each, gradient) for each, gradient in gradients.items()}

    def average_if_skipped(self, optimizer: Optimizer) -> None:
        """Average now, if a custom update has skipped postprocess_gradients() and relies on DDP."""
        if not self.averaged:
            named = optimizers_in_order(self._learner).items()
            name = next((name for name, each in named if each is optimizer), "")
            self._average({name: optimizer}, {})

    def adapt_coefficients(self, adapt: Callable[[], None]) -> None:
        learner = self._learner
        if not self._has_peers:
            adapt()
        elif self._uneven_shards.may_finish():
            trained = [name for name in sorted(learner.module.keys()) if not self.had_no_data(name)]
            _coefficients.average_kl(learner, self._backend, self._shares, trained)
            adapt()
            _coefficients.share_kl_coefficients(learner, self._backend, self._shares)

    def _lend_rows(self, minibatch: Mapping[str, Any]) -> None:
        self._lent = {}
        for name in self._shares.with_data():
            fractions = self._shares.fractions(name)
            if not all(fractions):
                source = self._shares.first_with_data(name)
                rows = lend(self._backend, minibatch.get(name), source, self._learner.device)
                if not fractions[self._backend.rank]:
                    self._lent[name] = rows

    def _without_lent(self, table: Any) -> Any:
        """Its keys are modules' ids, or the keys of metrics, which start with one."""
        if not self._lent:
            return table
        modules = {key: key[0] if isinstance(key, tuple) else key for key in table}
        return {key: table[key] for key in table if modules[key] not in self._lent}

    @contextlib.contextmanager
    def _averaging_in_backward(self) -> Iterator[None]:
        """Average as each backward pass ends, as DDP does, where the user's code could tell."""

        reached: set[str] = set()

        def average_now() -> None:
            # Learners whose passes come in another order would mix old gradients with new ones.
            label = describe_set(", after a backward pass through modules", sorted(reached))
            self._average(optimizers_in_order(self._learner), {}, label)
            self._losses_are_weighted = False
            reached.clear()

        def on_gradient(module_id: str, _: Tensor) -> None:
            if not _open_no_syncs:
                reached.add(module_id)
                after_backward(0, average_now)

        with contextlib.ExitStack() as hooks:
            if has_custom_step(self._learner.__class__):
                modules = module_of_each_optimizer(self._learner)
                for name, optimizer in optimizers_in_order(self._learner).items():
                    hook = functools.partial(on_gradient, modules[name])
                    for each in parameters_of([optimizer]):
                        if each.requires_grad:
                            hooks.enter_context(each.register_post_accumulate_grad_hook(hook))
            yield

    def _forget_gradients(self, but_not: Collection[str]) -> None:
        """Clear what SAC leaves from the last minibatch, or it would be stepped on again."""
        modules = module_of_each_optimizer(self._learner)
        for name, optimizer in optimizers_in_order(self._learner).items():
            if modules[name] in self._learner.module and modules[name] not in but_not:
                optimizer.zero_grad()

    def _average(
        self, optimizers: Mapping[str, Optimizer], gradients: Gradients, label: str = ""
    ) -> Gradients:
        modules = {} if self._losses_are_weighted else module_of_each_optimizer(self._learner)
        weights = {name: self._shares.weight(module_id) for name, module_id in modules.items()}
        uneven = {name: weight for name, weight in weights.items() if weight != 1}
        return average(self._backend, optimizers, gradients, uneven, label)

    def _share_buffers(self) -> None:
        by_source: dict[int, list[Tensor]] = {}
        for module_id, module in torch_modules(self._learner):
            source = self._shares.first_with_data(module_id)
            by_source.setdefault(source, []).extend(shared_buffers(module).values())
        for source, buffers in by_source.items():
            broadcast_all(self._backend, buffers, source=source)
