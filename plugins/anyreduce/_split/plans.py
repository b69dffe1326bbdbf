"""Makes and compares plans. These are pure functions of the layers' needs and the cards' room."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from anyreduce._split.layers import Layer
from anyreduce._split.sharing import (
    COMFORTABLE,
    Need,
    Row,
    by_memory,
    by_speed,
    fullness,
    step_time,
)

_WORTH_MOVING = 0.95  # Of a step's time.

Plan = dict[Layer, int]  # The place of each layer's card.
Needs = dict[Layer | None, Need]  # None is code that runs on the first card.


@dataclasses.dataclass(frozen=True)
class Problem:
    """
    Attributes:
        order: The layers, as they run.
        certain: What they are sure to need. A model is refused by this alone.
        guessed: What they may need. Plans are made by this.
        speeds: The cards', if there are several chunks.
    """

    order: Sequence[Layer]
    certain: Needs
    guessed: Needs
    rooms: Sequence[int]
    chunks: int
    speeds: Sequence[float]

    def totals(self, plan: Plan, needs: Needs) -> list[Need]:
        row = Row([needs[layer] for layer in plan], needs[None])
        return row.totals(list(plan.values()), len(self.rooms))

    def by_shares(self, shares: Sequence[float]) -> Plan:
        return next(self._plans(self.guessed, lambda row: by_memory(row, shares)))

    def tightest(self, current: Plan) -> Plan:
        """Return the plan that is furthest from being sure to overflow."""
        plans = self._plans(self.certain, lambda row: by_memory(row, self.rooms, Need.least))
        return min([*plans, *filter(None, [current])], key=self._least_fullness)

    def best(self, otherwise: Plan) -> Plan:
        def share(row: Row) -> list[int]:
            if self.speeds:
                return by_speed(row, self.rooms, self.speeds)
            return by_memory(row, self.rooms)

        possible = (p for p in self._plans(self.guessed, share) if self._least_fullness(p) <= 1)
        return min(possible, key=lambda p: max(self._fullness(p), COMFORTABLE), default=otherwise)

    def is_worth_moving(self, now: Plan, then: Plan, *, for_speed: bool) -> bool:
        """Only for a real gain, since the user may have made copies of the weights by now."""
        if now == then:
            return False
        if self._fullness(now) > COMFORTABLE:
            return self._fullness(then) < self._fullness(now) or self._least_fullness(now) > 1
        if not (for_speed and self.speeds):
            return False
        is_faster = self._time(then) < _WORTH_MOVING * self._time(now)
        return is_faster or self._cuts(then) < self._cuts(now)

    def _plans(self, needs: Needs, share: Callable[[Row], list[int]]) -> Iterator[Plan]:
        """Yield a plan that grants the layers' wishes, and then those that grant fewer."""
        for with_companions, with_first in itertools.product((True, False), repeat=2):
            heads = {layer: layer.head(with_companions=with_companions) for layer in self.order}
            groups = {layer: Need() for layer in self.order if heads[layer] is layer}
            for layer, head in heads.items():
                groups[head] += needs[layer]
            pinned = [layer for layer in groups if with_first and layer.is_wanted_first]
            on_first = sum(map(groups.pop, pinned), needs[None])
            places = dict(zip(groups, share(Row(list(groups.values()), on_first)), strict=True))
            yield {layer: places.get(head, 0) for layer, head in heads.items()}

    def _fullness(self, plan: Plan) -> float:
        return fullness(self.totals(plan, self.guessed), self.rooms)

    def _least_fullness(self, plan: Plan) -> float:
        return fullness(self.totals(plan, self.certain), self.rooms, Need.least)

    def _time(self, plan: Plan) -> float:
        return step_time(self.totals(plan, self.guessed), self.speeds, self.chunks)

    def _cuts(self, plan: Plan) -> int:
        return sum(plan[one] != plan[other] for one, other in itertools.pairwise(self.order))
