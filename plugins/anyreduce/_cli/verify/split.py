"""Trains the model of `anyreduce test` through split(): whole, and in chunks."""

import copy
import math
from collections.abc import Sequence

from anyreduce._cli.verify.results import FAIL, PASS, SPLIT, Check
from anyreduce._ddp import parity
from anyreduce._split.api import split
from anyreduce._split.options import choose_cards
from anyreduce._split.peer_copies import ensure_sound_copies

_CHUNKS = 1, 2


def check(devices: Sequence[str]) -> Check:
    start, runs = parity.make_model(), []
    for chunks in _CHUNKS:
        # The middle layer has nearly all weights. These shares put it on the last card.
        shares = [0.02] * (len(devices) - 1) + [1]
        model = split(copy.deepcopy(start), devices, shares=shares, chunks=chunks)
        parity.train(model, parity.whole_batch(len(_CHUNKS)).to(devices[0]))
        runs.append(parity.Trained.of(model, parity.weights_of(start)))
    error, is_wrong = parity.compare_with_one_process(runs)
    cause = (
        f"The weights differ from the CPU's, by {error:.0%} of how far training moves them.\n"
        "Do not train a split model here."
    )
    failure = ensure_sound_copies(choose_cards(devices))
    return Check(
        SPLIT,
        FAIL if is_wrong else PASS,
        cause if is_wrong else None,
        passed_over=(f"direct copies: {failure}",) if failure else (),
        weight_error=error if math.isfinite(error) else None,
    )
