"""Measures the cards: how much memory each has free, and how fast it multiplies matrices."""

import functools
import time

import torch

_SIZES = [64 << power for power in range(7)]
_LONG_ENOUGH, _ROUNDS = 0.01, 5
_NOISE = 1.3  # Speeds closer than this count as equal.


def free_bytes(card: torch.device) -> int:
    """Return what torch can still allocate on the card itself, and not in the host's memory."""
    free, total = torch.cuda.mem_get_info(card)
    return min(free + torch.cuda.memory_reserved(card), total) - torch.cuda.memory_allocated(card)


@functools.cache
def speeds_of(cards: tuple[torch.device, ...], dtype: torch.dtype) -> tuple[float, ...]:
    """Return each card's speed, where the fastest has 1."""
    room = min(map(free_bytes, cards))
    for size in _SIZES:
        slowest = max(min(_multiply(card, size, dtype) for _ in range(2)) for card in cards)
        if slowest >= _LONG_ENOUGH or 32 * size * size * dtype.itemsize > room:
            break
    # In turn, so that a busy host or a card that is waking up spoils rounds and not one card.
    rounds = [[_multiply(card, size, dtype) for card in cards] for _ in range(_ROUNDS)]
    seconds = [min(times) for times in zip(*rounds, strict=True)]
    best = min(seconds)
    return tuple(best / each if each > _NOISE * best else 1.0 for each in seconds)


def _multiply(card: torch.device, size: int, dtype: torch.dtype) -> float:
    matrix = torch.ones(size, size, dtype=dtype, device=card)
    torch.cuda.synchronize(card)
    started = time.perf_counter()
    with torch.autocast("cuda", enabled=False):
        matrix @ matrix
    torch.cuda.synchronize(card)
    return time.perf_counter() - started
