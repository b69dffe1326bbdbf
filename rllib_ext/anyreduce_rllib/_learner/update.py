"""Keeps the learners one model through the minibatches of one update."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from anyreduce._adapter import (
    Backend,
    after_backward,
    average_gradients,
    broadcast_all,
    describe_set,
    shared_buffers,
)
from anyreduce_rllib._fast.known import is_overridden
from anyreduce_rllib._learner import coefficients
from anyreduce_rllib._learner.metrics import discarding_metrics
from anyreduce_rllib._learner.modules import (
    Gradients,
    name_of,
    optimizers_in_order,
    parameters_of,
    torch_modules,
)
from anyreduce_rllib._learner.shares import Shares
from anyreduce_rllib._learner.uneven_shards import UnevenShards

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
        minibatches: How many the learners have agreed on, from Ray 2.61.
    """

    def __init__(self, learner: Any, backend: Backend) -> None:
        self._learner, self._backend = learner, backend
        self._has_peers = backend.world_size > 1
        self.shares, self.uneven_shards = Shares(backend), UnevenShards(backend)
        self._trained: set[str] | None = None  # Until the first minibatch.
        self._lent: dict[str, Any] = {}
        self.averaged = self._losses_are_weighted = False
        self.minibatches = 0

    def agree_on(self, plan: Any) -> Any:
        """Stock needs torch.distributed, and leaves out a module that a learner has no data for."""
        if not self._has_peers:
            return plan
        if self._learner.config.never_skip_update:  # The user wants an error for missing data.
            return _largest(plan, self._backend)
        own = plan._replace(
            skip=plan.skip and any(plan.modules_with_data),
            modules_without_data=(False,) * len(plan.modules_without_data),
        )
        agreed = _largest(own, self._backend)
        self.minibatches = agreed.num_minibatches
        return agreed._replace(skip=agreed.skip or not any(agreed.modules_with_data))

    def on_minibatch(self, train: Callable[[Any], Any], minibatch: Mapping[str, Any]) -> Any:
        """Return what `train` does, or None where no learner trains."""
        self._trained = trained = self._trained or set()
        if not self._has_peers:
            trained.update(minibatch)
            self._forget_gradients(but_not=minibatch)
            return train(minibatch) if minibatch else None
        if not self.uneven_shards.may_train():
            return None
        if self.shares.gather(self._learner.module.keys(), minibatch):
            self._lent = self.shares.borrow(minibatch, self._learner.device)
        if not (module_ids := self.shares.with_data()):
            return None
        trained.update(module_ids)
        rows = {**minibatch, **self._lent}
        self._forget_gradients(but_not=module_ids)
        self.averaged = self._losses_are_weighted = False
        with self._averaging_in_backward(), discarding_metrics(self._learner, self._lent):
            outcome = train({name: rows[name] for name in module_ids})
        self._share_buffers()
        coefficients.average_running_means(self._learner, self._backend, self.shares)
        return [self._without_lent(each) for each in outcome]

    def had_no_data(self, module_id: str) -> bool:
        return self._trained is not None and module_id not in self._trained

    def weigh_losses(self, losses: dict[str, Any]) -> dict[str, Any]:
        """Weigh the gradients that come from these, which is right also for a shared encoder."""

        def weigh(weight: float, gradient: Tensor) -> Tensor:
            self._losses_are_weighted = True  # SAC makes its gradients from other losses.
            return gradient * weight

        weights = {name: self.shares.weight(name) for name in losses} if self._has_peers else {}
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
        if not (self._has_peers and _has_custom_step(self._learner.__class__)) or _open_no_syncs:
            return compute_gradients()
        with no_sync():
            gradients = compute_gradients()
        means = self._average(optimizers_in_order(self._learner), gradients)
        return {each: means.get(each, gradient) for each, gradient in gradients.items()}

    def average_if_skipped(self, optimizer: Optimizer) -> None:
        """Average now, if a custom update has skipped postprocess_gradients() and relies on DDP."""
        if not self.averaged:
            self._average({name_of(self._learner, optimizer): optimizer}, {})

    def adapt_coefficients(self, adapt: Callable[[], None]) -> None:
        learner = self._learner
        if not self._has_peers:
            adapt()
        elif self.uneven_shards.may_finish():
            trained = [name for name in sorted(learner.module.keys()) if not self.had_no_data(name)]
            coefficients.average_kl(learner, self._backend, self.shares, trained)
            adapt()
            coefficients.share_kl_coefficients(learner, self._backend, self.shares)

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
            if _has_custom_step(self._learner.__class__):
                modules = self._learner._optimizer_name_to_module
                for name, optimizer in optimizers_in_order(self._learner).items():
                    hook = functools.partial(on_gradient, modules[name])
                    for each in parameters_of([optimizer]):
                        if each.requires_grad:
                            hooks.enter_context(each.register_post_accumulate_grad_hook(hook))
            yield

    def _forget_gradients(self, but_not: Collection[str]) -> None:
        """Clear what SAC leaves from the last minibatch, or it would be stepped on again."""
        modules = self._learner._optimizer_name_to_module
        for name, optimizer in optimizers_in_order(self._learner).items():
            if modules[name] in self._learner.module and modules[name] not in but_not:
                optimizer.zero_grad()

    def _average(
        self, optimizers: Mapping[str, Optimizer], gradients: Gradients, label: str = ""
    ) -> Gradients:
        """Average over the learners, which raise unless they have the same `label`.

        Also set `.grad`, which steps wherever the dict has no entry.
        """
        parameters = parameters_of(optimizers.values())
        unweighted: Gradients = {each: gradients.get(each, each.grad) for each in parameters}
        own = dict(unweighted)
        modules = {} if self._losses_are_weighted else self._learner._optimizer_name_to_module
        for name in optimizers.keys() & modules.keys():
            if (weight := self.shares.weight(modules[name])) != 1:
                for each in parameters_of([optimizers[name]]):
                    if unweighted[each] is not None:
                        own[each] = unweighted[each] * weight
        contents = describe_set("gradients of optimizers", list(optimizers)) + label
        means = average_gradients(self._backend, parameters, list(own.values()), contents)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean
        return {each: each.grad for each in parameters if each.grad is not None}

    def _share_buffers(self) -> None:
        by_source: dict[int, list[Tensor]] = {}
        for module_id, module in torch_modules(self._learner):
            source = self.shares.first_with_data(module_id)
            by_source.setdefault(source, []).extend(shared_buffers(module).values())
        for source, buffers in by_source.items():
            broadcast_all(self._backend, buffers, source=source)


@functools.cache
def _has_custom_step(learner_class: type) -> bool:
    """Whether code of the user's can see a minibatch's gradients before postprocess_gradients()."""
    return is_overridden(learner_class, "_update", "_uncompiled_update", "compute_gradients")


def _largest(plan: Any, backend: Backend) -> Any:
    """Return the maximum over the learners, of each field."""
    fields = [field if isinstance(field, tuple) else (field,) for field in plan]
    numbers = torch.tensor([int(number) for field in fields for number in field], device="cpu")
    backend.all_reduce(numbers, "max")
    most = iter(numbers.tolist())

    def agreed(own: Any) -> Any:
        return tuple(map(agreed, own)) if isinstance(own, tuple) else type(own)(next(most))

    return type(plan)(*map(agreed, plan))
