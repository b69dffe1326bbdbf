"""Decides which card has each layer: at first from the weights, and then from a real step."""

import gc
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyreduce._log import announce, count
from anyreduce._split import reports
from anyreduce._split.cards import free_bytes, speeds_of
from anyreduce._split.layers import Layer, bytes_of, share_out_tensors
from anyreduce._split.measurement import Measurement
from anyreduce._split.optimizers import Optimizers
from anyreduce._split.options import SplitOptions
from anyreduce._split.plans import Needs, Plan, Problem
from anyreduce._split.sharing import Need, fullness
from anyreduce._torch.autograd import can_hook_saved_tensors

_MEASURE_AGAIN = 1.25  # Once inputs, or the trainable weights, have grown this much.
_OFFLOAD_FROM = 0.75  # Of the memory that gradients leave, while a step is measured.
_MOST_WAITS = 8  # Backward passes, for one after which layers can move.


class Planner:
    """Watches one model's steps, and moves its layers.

    Attributes:
        has_copies: Whether the model has been deep-copied, as for an average of its weights.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        cards: tuple[torch.device, ...],
        options: SplitOptions,
        move: Callable[[WeakIdKeyDictionary], None],
    ) -> None:
        """`move` is given each tensor's card, once the layers have theirs."""
        self.has_copies = False
        self._model, self._name = weakref.ref(model), type(model).__name__
        self._layers, self._cards, self._options, self._move = layers, cards, options, move
        self._order, self._plan, self._rooms = list(layers), Plan(), list[int]()
        self._parameters = [weakref.ref(each) for each in model.parameters()]
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._measured: Needs = {}
        self._measurement: Measurement | None = None
        self._largest: dict[object, int] = {}
        self._waits = 0

    def start(self, install: Callable[[], None]) -> None:
        """Make the first plan, or raise. Call `install`, and then move the layers."""
        optimizers = self._survey()
        problem = self._problem(optimizers, {})
        plan = self._solve(problem)
        install()
        self._apply(plan, optimizers)
        self._announce(problem, f"{self._name} is split over {count(len(self._cards), 'GPU')}")

    def measurement_for(self, entry: object, inputs: Sequence[Tensor]) -> Measurement | None:
        """Return what is to measure this call, if it may need more than any before it."""
        if not torch.is_grad_enabled():
            return None
        alive = (each() for each in self._parameters)
        trainable = sum(each.numel() for each in alive if each is not None and each.requires_grad)
        sizes = {entry: 1 + sum(each.numel() for each in inputs), None: trainable}
        grown = {k: n for k, n in sizes.items() if n > _MEASURE_AGAIN * self._largest.get(k, 0)}
        if not (trainable and (grown or self._measurement) and can_hook_saved_tensors()):
            return None
        self._measurement = self._measurement or self._begin_measurement()
        self._largest |= grown
        return self._measurement

    def abandon_measurement(self) -> None:
        """After a step that has failed. The user may try a smaller batch."""
        self._measurement, self._largest = None, {}

    def _begin_measurement(self) -> Measurement:
        self._survey()
        limits, self._waits = {}, 0
        for card in self._cards:
            own = (t for layer in self._layers if layer.card == card for t in layer.tensors())
            gradients = bytes_of(each for each in own if each.requires_grad and each.grad is None)
            spare = _OFFLOAD_FROM * (free_bytes(card) - gradients)
            limits[card] = torch.cuda.memory_allocated(card) + spare
        return Measurement(limits, self._refuse_overflow, self._check_fit, self._end_measurement)

    def _refuse_overflow(self, on_host: int) -> None:
        """Stop before a batch that is far too large has filled the host's memory too."""
        if on_host > sum(self._rooms):
            raise reports.too_many_activations(self._name, on_host, sum(self._rooms))

    def _check_fit(self, measurement: Measurement) -> None:
        """As a backward pass begins, and so before the gradients and the state are made."""
        if measurement is not self._measurement:
            return
        if not self._options.shares:
            self._reorder([layer for layer in measurement.needs if layer])
        self._solve(self._problem(Optimizers(), measurement.needs), only_fit=True)

    def _end_measurement(self, measurement: Measurement) -> None:
        if measurement is not self._measurement:
            return
        is_first, optimizers = not self._measured, Optimizers()
        self._measurement, self._dtype = None, measurement.autocast or self._dtype
        measured = dict(self._measured)
        for key, need in measurement.needs.items():
            measured[key] = max(need, measured.get(key, Need()), key=Need.likely)
        problem = self._problem(optimizers, measurement.needs, measured)
        plan, self._measured = self._solve(problem), measured
        if not problem.is_worth_moving(self._plan, plan, for_speed=not self.has_copies):
            if is_first:
                self._announce(problem, f"{self._name}'s first step has been measured")
        elif measurement.can_move_layers():
            self._apply(plan, optimizers)
            self._announce(problem, f"layers of {self._name} have moved. `shares` keeps them fixed")
        elif self._waits < _MOST_WAITS:
            self._measurement, self._waits = measurement, self._waits + 1
        else:
            reason = "cannot move to a better plan, since a graph is always kept. Give `shares`"
            self._announce(problem, f"layers of {self._name} {reason}")

    def _reorder(self, ran: Sequence[Layer]) -> None:
        """Put the layers that ran in that order. Each other one stays behind its neighbour."""
        position, latest, keys = {layer: i for i, layer in enumerate(ran)}, -1, {}
        for layer in self._order:
            keys[layer] = latest = position.get(layer, latest)
        self._order.sort(key=keys.__getitem__)

    def _survey(self) -> Optimizers:
        """Find the optimizers, and the bytes that the model may have on each card."""
        gc.collect()  # An earlier model, or a step that failed, may be waiting for that.
        optimizers = Optimizers()
        tensors = {each for layer in self._layers for each in layer.tensors()}
        self._rooms = [max(free_bytes(c) + optimizers.held_on(c, tensors), 0) for c in self._cards]
        return optimizers

    def _problem(self, optimizers: Optimizers, step: Needs, most: Needs | None = None) -> Problem:
        """`step` is what this step needs, and `most` the most that any step has needed."""
        most = most or step
        certain: Needs = {None: step.get(None, Need())}
        guessed: Needs = {None: most.get(None, Need())}
        for layer, tensors in share_out_tensors(self._layers).items():
            module = layer.reference()
            is_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            work = 0 if most or is_lookup else sum(each.numel() for each in layer.tensors())
            certain[layer], guessed[layer] = (
                step.get(layer, Need()),
                most.get(layer, Need(work=work)),
            )
            is_reached = certain[layer].activations > 0 and not getattr(module, "sparse", False)
            for each in tensors:
                certain[layer] += optimizers.need_of(each, guess=False, is_reached=is_reached)
                guessed[layer] += optimizers.need_of(each, guess=True)
        chunks = self._options.chunks if len(self._cards) > 1 and not self._options.shares else 1
        speeds = speeds_of(self._cards, self._dtype) if chunks > 1 else ()
        return Problem(self._order, certain, guessed, self._rooms, chunks, speeds)

    def _solve(self, problem: Problem, *, only_fit: bool = False) -> Plan:
        """Return the best plan, or with `only_fit` any that may fit. Raise if none can."""
        if shares := self._options.shares:
            plan = self._plan or problem.by_shares(shares)
        else:
            plan = problem.tightest(self._plan)
        totals = problem.totals(plan, problem.certain)
        if fullness(totals, self._rooms, Need.least) > 1:
            self.abandon_measurement()
            raise reports.shortage(self._name, self._cards, totals, self._rooms, bool(shares))
        return plan if shares or only_fit else problem.best(otherwise=plan)

    def _apply(self, plan: Plan, optimizers: Optimizers) -> None:
        self._plan, homes = plan, WeakIdKeyDictionary()
        for card in self._cards:
            torch.cuda.synchronize(card)
        for layer, tensors in share_out_tensors(self._layers).items():
            layer.card = card = self._cards[plan[layer]]
            for tensor in tensors:
                optimizers.move_state(tensor, card)
                homes.update({each: card for each in (tensor, tensor.grad) if each is not None})
        self._move(homes)
        torch.clear_autocast_cache()
        torch.cuda.empty_cache()  # On Windows, no failed allocation would prompt torch to.

    def _announce(self, problem: Problem, heading: str) -> None:
        totals = problem.totals(self._plan, problem.guessed)
        lines = reports.describe_cards(self._cards, self._order, totals, self._rooms)
        if not self._measured:
            lines.append("  That counts gradients and optimizer state, but no activations yet.")
            if (model := self._model()) is not None and len(self._cards) > 1:
                lines += reports.advise_on_chunks(model, totals, self._options.chunks)
        announce("\n".join([f"anyreduce: {heading}", *lines]))
