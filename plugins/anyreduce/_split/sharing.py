"""Shares a row of layers among cards. These are pure functions of sizes and speeds."""

import dataclasses
from collections.abc import Callable, Sequence

# Of a card's free memory. The rest is for fragmentation, and for the libraries' workspaces.
COMFORTABLE = 0.9
_BISECTIONS = 40


@dataclasses.dataclass(frozen=True)
class Need:
    """What some layers need in a training step, in bytes. `work` is in operations."""

    weights: int = 0
    gradients: int = 0
    state: int = 0
    scratch: int = 0  # What the optimizer allocates during its step.
    activations: int = 0
    largest: int = 0  # Activation. The backward pass has about two more of its size at a time.
    outputs: int = 0  # What a loss outside the model is likely to save.
    work: float = 0.0

    def __add__(self, other: "Need") -> "Need":
        return Need(
            self.weights + other.weights,
            self.gradients + other.gradients,
            self.state + other.state,
            self.scratch + other.scratch,
            self.activations + other.activations,
            max(self.largest, other.largest),
            max(self.outputs, other.outputs),
            self.work + other.work,
        )

    def likely(self) -> int:
        """The peak where gradients are accumulated, and so exist beside the activations."""
        passing = max(self.scratch, self.activations + self.outputs + 2 * self.largest)
        return self.weights + self.gradients + self.state + passing

    def least(self) -> int:
        """A peak that no training loop stays under."""
        return self.weights + self.state + max(self.gradients + self.scratch, self.activations)


@dataclasses.dataclass(frozen=True)
class Row:
    """The needs of layers in the order in which they run, and what the first card has anyway."""

    needs: Sequence[Need]
    on_first: Need

    def totals(self, places: Sequence[int], cards: int) -> list[Need]:
        """Return each card's need, given the place of each layer's card."""
        totals = [self.on_first, *[Need()] * (cards - 1)]
        for need, place in zip(self.needs, places, strict=True):
            totals[place] += need
        return totals


def fullness(
    totals: Sequence[Need], rooms: Sequence[float], size: Callable[[Need], int] = Need.likely
) -> float:
    """Return how full the fullest card is."""
    return max(size(need) / max(room, 1) for need, room in zip(totals, rooms, strict=True))


def step_time(totals: Sequence[Need], speeds: Sequence[float], chunks: int) -> float:
    """One chunk passes every card, and the others follow at the pace of the busiest."""
    times = [need.work / speed for need, speed in zip(totals, speeds, strict=True)]
    return (sum(times) + (chunks - 1) * max(times)) / chunks


def by_memory(
    row: Row, rooms: Sequence[float], size: Callable[[Need], int] = Need.likely
) -> list[int]:
    """Return the places that leave the fullest card least full."""
    places = _level(row, len(rooms), lambda need, place: size(need) / max(rooms[place], 1e-9))
    assert places is not None
    return places


def by_speed(row: Row, rooms: Sequence[float], speeds: Sequence[float]) -> list[int]:
    """Return the places that leave the busiest card least busy, as far as memory allows."""
    places = _level(
        row,
        len(rooms),
        lambda need, place: need.work / speeds[place],
        lambda need, place: need.likely() <= COMFORTABLE * rooms[place],
    )
    return by_memory(row, rooms) if places is None else places


def _level(
    row: Row,
    cards: int,
    load: Callable[[Need, int], float],
    fits: Callable[[Need, int], bool] = lambda need, place: True,
) -> list[int] | None:
    """Bisect for the lowest load at which the cards, filled in turn, hold the whole row."""

    def fill(level: float) -> list[int] | None:
        places, place, held = [], 0, row.on_first
        for need in row.needs:
            held += need
            while load(held, place) > level or not fits(held, place):
                place, held = place + 1, need
                if place == cards:
                    return None
            places.append(place)
        return places

    whole = sum(row.needs, row.on_first)
    low, high = 0.0, max(load(whole, place) for place in range(cards))
    best = fill(high) if fits(row.on_first, 0) else None
    for _ in range(_BISECTIONS if best else 0):
        if (places := fill(middle := (low + high) / 2)) is None:
            low = middle
        else:
            best, high = places, middle
    return best
