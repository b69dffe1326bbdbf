"""Puts a split into words: its plan, or why the model does not fit."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn

from anyreduce._errors import PlacementError
from anyreduce._split.layers import Layer, has_batch_norm
from anyreduce._split.sharing import COMFORTABLE, Need, fullness, step_time

WHAT_TO_TRY = (
    "Try a smaller batch with gradient accumulation, activation checkpointing, weights in "
    "bfloat16, freezing layers as LoRA does, or an optimizer with less state."
)
_CHUNKS_TO_SUGGEST, _WORTH_SUGGESTING = 4, 0.85


class DoesNotFit(PlacementError, torch.cuda.OutOfMemoryError):
    """Also torch's error, in type and first words, for programs that search for a batch size."""


def size(nbytes: float) -> str:
    unit, name = next(
        (each for each in [(1 << 30, "GiB"), (1 << 20, "MiB")] if nbytes >= each[0]),
        (1 << 10, "KiB"),
    )
    return f"{nbytes / unit:.1f} {name}"


def describe_cards(
    cards: Sequence[torch.device],
    layers: Sequence[Layer],
    totals: Sequence[Need],
    rooms: Sequence[int],
) -> list[str]:
    runs = [list(run) for _, run in itertools.groupby(layers, lambda layer: layer.card)]
    lines = []
    for card, need, room in zip(cards, totals, rooms, strict=True):
        ends = (dict.fromkeys([run[0].name, run[-1].name]) for run in runs if run[0].card == card)
        lines.append(
            f"  {card} ({torch.cuda.get_device_name(card)}): {size(need.likely())} of "
            f"{size(room)} free ({fullness([need], [room]):.0%}), for "
            + (", ".join(" to ".join(names) for names in ends) or "no layer")
        )
    if fullness(totals, rooms) > COMFORTABLE:
        lines.append(f"  Training may not fit. {WHAT_TO_TRY}")
    return lines


def advise_on_chunks(model: nn.Module, totals: Sequence[Need], chunks: int) -> list[str]:
    caveat = " BatchNorm then sees one chunk at a time, which changes the result."
    caveat = caveat if has_batch_norm(model) else ""
    if chunks > 1:
        return [f"  Each batch passes through in {chunks} chunks.{caveat}"]
    alike = [1.0] * len(totals)
    piped, in_turn = (step_time(totals, alike, each) for each in (_CHUNKS_TO_SUGGEST, 1))
    if piped >= _WORTH_SUGGESTING * in_turn:
        return []
    return [
        f"  The GPUs take turns. With chunks={_CHUNKS_TO_SUGGEST} they work at once, and a step "
        f"may take {piped / in_turn:.0%} of the time, if a chunk keeps a GPU busy.{caveat}"
    ]


def too_many_activations(name: str, nbytes: int, room: int) -> DoesNotFit:
    found = (
        f"This batch's activations take over {size(nbytes)}, and the GPUs have {size(room)} free"
    )
    return _refusal(name, f"{found}.\n")


def shortage(
    name: str,
    cards: Sequence[torch.device],
    totals: Sequence[Need],
    rooms: Sequence[int],
    has_shares: bool,
) -> DoesNotFit:
    whole = sum(totals, Need())
    parts = {
        "weights": whole.weights,
        "gradients": whole.gradients,
        "the optimizer's state": whole.state,
        "its step (none with fused=True)": whole.scratch,
        "activations": whole.activations,
    }
    needs = ", ".join(f"{size(nbytes)} for {part}" for part, nbytes in parts.items() if nbytes)
    by_card = "; ".join(
        f"{card} would need at least {size(need.least())}, and has {size(room)} free"
        for card, need, room in zip(cards, totals, rooms, strict=True)
    )
    advice = ""
    if has_shares:
        advice = "Leave out `shares`, to share by free memory. "
    elif whole.least() <= sum(rooms):
        advice = "Whole layers fill the cards in turn, so another order of `devices` may fit. "
    return _refusal(name, f"It needs {needs}.\n{by_card}.\n{advice}")


def _refusal(name: str, details: str) -> DoesNotFit:
    return DoesNotFit(f"CUDA out of memory. {name} does not fit. {details}{WHAT_TO_TRY}")
