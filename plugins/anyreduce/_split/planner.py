"""Decides which card has each layer: at first from the weights, and then from a real step."""

import gc
import itertools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from anyreduce._log import announce, count
from anyreduce._split import reports
from anyreduce._split.cards import free_bytes, speeds_of, synchronize
from anyreduce._split.layers import Layer, bytes_of, share_out_tensors
from anyreduce._split.measurement import Measurement
from anyreduce._split.optimizers import Optimizers
from anyreduce._split.options import SplitOptions
from anyreduce._split.sharing import (
    COMFORTABLE,
    Need,
    Row,
    by_memory,
    by_speed,
    fullness,
    step_time,
)
from anyreduce._torch.autograd import can_hook_saved_tensors

_MEASURE_AGAIN = 1.25  # Once inputs, or the trainable weights, have grown this much.
_WORTH_MOVING = 0.95  # Of a step's time.
_OFFLOAD_FROM = 0.75  # Of the memory that gradients leave, while a step is measured.

Plan = dict[Layer, int]  # The place of each layer's card.
Move = Callable[[WeakIdKeyDictionary], None]


class Planner:
    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        cards: tuple[torch.device, ...],
        options: SplitOptions,
        move: Move,
    ) -> None:
        """`move` is given each tensor's card, once the layers have theirs."""
        self._model, self._name = weakref.ref(model), type(model).__name__
        self._layers, self._cards, self._options, self._move = layers, cards, options, move
        self._order, self._plan = list(layers), Plan()
        self._parameters = [weakref.ref(each) for each in model.parameters()]
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self._measured: dict[Layer | None, Need] = {}
        self._measurement: Measurement | None = None
        self._largest: dict[object, int] = {}
        self._rooms: list[int] = []
        self.has_copies = False  # Such as an average of the weights, which must stay beside them.

    def start(self, install: Callable[[], None]) -> None:
        """Make the first plan, or raise. Call `install`, and then move the layers."""
        optimizers = self._survey()
        needs = self._needs(optimizers, guess=True)
        plan = self._choose(needs, self._require_fit(optimizers))
        install()
        self._apply(plan, optimizers)
        self._announce(needs, f"{self._name} is split over {count(len(self._cards), 'GPU')}")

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
        optimizers = self._survey()
        self._require_fit(optimizers, measured={})
        limits = {}
        for card in self._cards:
            own = (t for layer in self._layers if layer.card == card for t in layer.tensors())
            gradients = bytes_of(each for each in own if each.requires_grad and each.grad is None)
            spare = _OFFLOAD_FROM * (free_bytes(card) - gradients)
            limits[card] = torch.cuda.memory_allocated(card) + spare
        return Measurement(limits, self._refuse_overflow, self._end_measurement)

    def _refuse_overflow(self, on_host: int) -> None:
        """Stop before a batch that is far too large has filled the host's memory too."""
        if on_host > sum(self._rooms):
            raise reports.DoesNotFit(
                f"{reports.does_not_fit(self._name)} This batch's activations take over "
                f"{reports.size(on_host)}, and the GPUs have {reports.size(sum(self._rooms))} "
                f"free.\n{reports.WHAT_TO_TRY}"
            )

    def _end_measurement(self, measurement: Measurement) -> None:
        if measurement is not self._measurement:
            return
        is_first, optimizers = not self._measured, Optimizers()
        self._measurement, self._dtype = None, measurement.autocast or self._dtype
        measured = {
            key: need for key, need in measurement.needs.items() if key in {*self._plan, None}
        }
        if not self._options.shares:
            self._reorder([layer for layer in measured if layer])
        try:
            fitting = self._require_fit(optimizers, measured)
        except reports.DoesNotFit:
            self.abandon_measurement()
            raise
        for key, need in measured.items():
            self._measured[key] = max(need, self._measured.get(key, Need()), key=Need.likely)
        needs = self._needs(optimizers, guess=True)
        plan = self._choose(needs, fitting)
        if not self._is_worth_moving(needs, plan):
            if is_first:
                self._announce(needs, f"{self._name}'s first step has been measured")
        elif measurement.can_move_layers():
            self._apply(plan, optimizers)
            moved = f"some of {self._name}'s layers have moved. To keep them fixed, give `shares`."
            self._announce(needs, moved)
        else:
            self._measurement = measurement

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

    def _needs(
        self,
        optimizers: Optimizers,
        *,
        guess: bool,
        measured: dict[Layer | None, Need] | None = None,
    ) -> dict[Layer | None, Need]:
        measured = self._measured if measured is None else measured
        needs: dict[Layer | None, Need] = {None: measured.get(None, Need())}
        for layer, tensors in share_out_tensors(self._layers).items():
            is_lookup = isinstance(layer.reference(), nn.Embedding)
            work = 0 if measured or is_lookup else sum(each.numel() for each in layer.tensors())
            stored = (optimizers.need_of(each, guess=guess) for each in tensors)
            needs[layer] = sum(stored, measured.get(layer, Need(work=work)))
        return needs

    def _share(
        self, needs: dict[Layer | None, Need], how: Callable[[Row], list[int]], *, pin: bool
    ) -> Plan:
        groups = {layer: needs[layer] for layer in self._order if not layer.leader}
        for layer in self._order:
            if layer.leader:
                groups[layer.leader] += needs[layer]
        pinned = [layer for layer in groups if pin and layer.is_wanted_first]
        on_first = sum(map(groups.pop, pinned), needs[None])
        plan = dict(zip(groups, how(Row(list(groups.values()), on_first)), strict=True))
        return {layer: plan.get(layer.leader or layer, 0) for layer in self._layers}

    def _totals(self, needs: dict[Layer | None, Need], plan: Plan) -> list[Need]:
        row = Row([needs[layer] for layer in plan], needs[None])
        return row.totals(list(plan.values()), len(self._cards))

    def _choose(self, needs: dict[Layer | None, Need], fitting: Plan) -> Plan:
        """Return the best plan. `fitting` is one that is not sure to overflow."""
        rooms = self._rooms

        def share(row: Row) -> list[int]:
            if self._options.chunks > 1 and len(self._cards) > 1:
                return by_speed(row, rooms, speeds_of(self._cards, self._dtype))
            return by_memory(row, rooms)

        def rank(plan: Plan) -> float:
            return max(fullness(self._totals(needs, plan), rooms), COMFORTABLE)

        if self._options.shares:
            return fitting
        best = min((self._share(needs, share, pin=pin) for pin in (True, False)), key=rank)
        # Frozen weights may fit only if the guess of an optimizer is left out.
        return best if fullness(self._totals(needs, best), rooms, _weights) <= 1 else fitting

    def _require_fit(
        self, optimizers: Optimizers, measured: dict[Layer | None, Need] | None = None
    ) -> Plan:
        """Return a plan that may fit. This raises if none can, so it counts no guess."""
        needs, rooms = self._needs(optimizers, guess=False, measured=measured), self._rooms
        if shares := self._options.shares:
            guessed = self._needs(optimizers, guess=True)
            plan = self._plan or self._share(guessed, lambda row: by_memory(row, shares), pin=True)
        else:
            plan = self._share(needs, lambda row: by_memory(row, rooms, Need.least), pin=False)
        if fullness(totals := self._totals(needs, plan), rooms, Need.least) > 1:
            shortage = reports.describe_shortage(self._name, self._cards, totals, rooms)
            other_shares = "Leave out `shares`, to share by free memory. " if shares else ""
            raise reports.DoesNotFit(f"{shortage}\n{other_shares}{reports.WHAT_TO_TRY}")
        return plan

    def _is_worth_moving(self, needs: dict[Layer | None, Need], plan: Plan) -> bool:
        """Only for a real gain, since the user may have made copies of the weights by now."""
        now, then = self._totals(needs, self._plan), self._totals(needs, plan)
        if (full := fullness(now, self._rooms)) > COMFORTABLE:
            return fullness(then, self._rooms) < full
        if plan == self._plan or self.has_copies or (chunks := self._options.chunks) == 1:
            return False
        speeds = speeds_of(self._cards, self._dtype)
        is_faster = step_time(then, speeds, chunks) < _WORTH_MOVING * step_time(now, speeds, chunks)
        return is_faster or self._cuts(plan) < self._cuts(self._plan)

    def _cuts(self, plan: Plan) -> int:
        places = [plan[layer] for layer in self._order]
        return sum(one != other for one, other in itertools.pairwise(places))

    def _apply(self, plan: Plan, optimizers: Optimizers) -> None:
        self._plan, homes = plan, WeakIdKeyDictionary()
        synchronize(self._cards)
        for layer, tensors in share_out_tensors(self._layers).items():
            layer.card = card = self._cards[plan[layer]]
            for tensor in tensors:
                optimizers.move_state(tensor, card)
                homes.update({each: card for each in (tensor, tensor.grad) if each is not None})
        self._move(homes)
        torch.clear_autocast_cache()

    def _announce(self, needs: dict[Layer | None, Need], heading: str) -> None:
        totals = self._totals(needs, self._plan)
        lines = reports.describe_cards(self._cards, self._order, totals, self._rooms)
        if not self._measured:
            lines.append("  That counts gradients and optimizer state, but no activations yet.")
            if (model := self._model()) is not None and len(self._cards) > 1:
                lines += reports.advise_on_chunks(model, totals, self._options.chunks)
        announce("\n".join([f"anyreduce: {heading}", *lines]))


def _weights(need: Need) -> int:
    return need.weights
