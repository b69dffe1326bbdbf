"""Keeps the learners one model through the minibatches of one update."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from anyreduce._adapter import Backend, broadcast_all, log, shared_buffers
from anyreduce_rllib import _coefficients
from anyreduce_rllib._gradients import Gradients, average
from anyreduce_rllib._modules import torch_modules
from anyreduce_rllib._shares import Shares
from anyreduce_rllib._uneven_shards import UnevenShards
from anyreduce_rllib._upstream.learner import (
    has_custom_update,
    module_of_each_optimizer,
    optimizers_in_order,
)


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
            return train(minibatch) if minibatch else None
        if not self._uneven_shards.may_train():
            return None
        self._shares.gather(self._learner.module.keys(), minibatch)
        if not (module_ids := self._modules_to_train()):
            return None
        trained.update(module_ids)
        if not minibatch.keys() <= module_ids:
            minibatch = {name: rows for name, rows in minibatch.items() if name in module_ids}
        self._forget_gradients(but_not=minibatch)
        self.averaged = self._losses_are_weighted = False
        outcome = train(minibatch)
        self._share_buffers()
        _coefficients.average_running_means(self._learner, self._backend, self._shares)
        return outcome

    def had_no_data(self, module_id: str) -> bool:
        return self._trained is not None and module_id not in self._trained

    def weigh_losses(self, losses: dict[str, Any]) -> dict[str, Any]:
        """Weigh these rather than the gradients, which is right also for a shared encoder."""
        if not self._has_peers:
            return losses
        self._losses_are_weighted = True
        weights = {module_id: self._shares.weight(module_id) for module_id in losses}
        return {
            name: loss if weights[name] == 1 else loss * weights[name]
            for name, loss in losses.items()
        }

    def average(self, gradients: Gradients) -> Gradients:
        if not self._has_peers:
            return gradients
        self.averaged = True
        return gradients | self._average(optimizers_in_order(self._learner), gradients)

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

    def _modules_to_train(self) -> set[str]:
        anywhere, everywhere = set(self._shares.with_data()), set(self._shares.on_every_learner())
        if anywhere == everywhere or not has_custom_update(self._learner):
            return anywhere
        for module_id in anywhere - everywhere:
            _warn_of_leaving_out(module_id)
        return everywhere

    def _forget_gradients(self, but_not: Mapping[str, Any]) -> None:
        """Clear what SAC leaves from the last minibatch, or it would be averaged again."""
        modules = module_of_each_optimizer(self._learner)
        for name, optimizer in optimizers_in_order(self._learner).items():
            if modules[name] not in but_not:
                optimizer.zero_grad()

    def _average(self, optimizers: Mapping[str, Optimizer], gradients: Gradients) -> Gradients:
        modules = {} if self._losses_are_weighted else module_of_each_optimizer(self._learner)
        weights = {name: self._shares.weight(module_id) for name, module_id in modules.items()}
        uneven = {name: weight for name, weight in weights.items() if weight != 1}
        return average(self._backend, optimizers, gradients, uneven)

    def _share_buffers(self) -> None:
        by_source: dict[int, list[Tensor]] = {}
        for module_id, module in torch_modules(self._learner):
            source = self._shares.first_with_data(module_id)
            by_source.setdefault(source, []).extend(shared_buffers(module).values())
        for source, buffers in by_source.items():
            broadcast_all(self._backend, buffers, source=source)


@functools.cache
def _warn_of_leaving_out(module_id: str) -> None:
    log.warning(
        "Module %r is left out of each update in which some learner has no data for it, since the "
        "Learner has an _update() of its own. Override compute_gradients() or apply_gradients() "
        "instead, or use one learner.",
        module_id,
    )
