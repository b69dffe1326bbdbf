"""Times split() against the fastest card alone, in this process."""

import functools
import logging
import statistics
from collections.abc import Sequence

from anyreduce._cli.bench.results import SplitSteps, Timing
from anyreduce._cli.bench.workloads import StepWorkload, Training
from anyreduce._log import log
from anyreduce._split.api import split
from anyreduce._split.options import choose_cards
from anyreduce._split.peer_copies import ensure_sound_copies

_WIDTHS = (1024,) * 9  # The large model's size and arithmetic, in enough layers to share out.
_CHUNKS, _ROUNDS = (1, 4, 8), 3


def measure_split(devices: Sequence[str], batch: int) -> SplitSteps:
    log.setLevel(logging.WARNING)  # Or each split would log its plan.
    cards = choose_cards(devices)
    failure = ensure_sound_copies(cards)
    alone = min(_median(StepWorkload(Training(_WIDTHS, batch, card))).seconds for card in cards)
    training, steps = Training(_WIDTHS, batch, cards[0]), {}
    for chunks in _CHUNKS:
        wrap = functools.partial(split, devices=cards, chunks=chunks)
        steps[str(chunks)] = _median(StepWorkload(training, wrap=wrap))
    return SplitSteps(alone, steps, failure)


def _median(workload: StepWorkload) -> Timing:
    timings = [workload.time() for _ in range(1 + _ROUNDS)]  # The first warms up.
    seconds = statistics.median(each.seconds for each in timings[1:])
    return Timing(seconds, sum(each.wrong_values for each in timings))
