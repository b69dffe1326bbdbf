"""Tries direct copies between cards, and sends them through the host's memory if they fail.

Under some IOMMU settings they lose data in silence, or hang. So the first trial is in a child.
"""

import faulthandler
import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from anyreduce._devices.discovery import this_machine
from anyreduce._init.probe import cache
from anyreduce._init.probe.runner import READY, probe_copies
from anyreduce._log import announce, summarize
from anyreduce._process.child import report_to_parent
from anyreduce._split.cards import free_bytes
from anyreduce._torch.private import override_operator

# Drivers move small and large copies in different ways.
_SIZES = 1, 1 << 10, 1 << 20


@functools.cache
def ensure_sound_copies(cards: tuple[torch.device, ...], trust_untried: bool = False) -> str | None:
    """Return what is wrong with direct copies, if anything. From then on, they are not used.

    With `trust_untried`, if the child cannot use the cards, the trial in this process decides.
    """
    if len(cards) < 2:
        return None
    key = cache.digest("peer copies", cache.fingerprint(), sorted(map(str, cards)))
    if (result := cache.recall(key)) is None:
        result = probe_copies(cards, this_machine().variables_in_force())
        if result.conclusive:
            cache.remember(key, result)
    from_child = None if trust_untried and not result.conclusive else result.failure
    if failure := from_child or _try_copies(cards):
        announce(f"anyreduce: copies between the GPUs go through the host, since {failure}.")
        _copy_through_host()
    return failure


def _try_copies(cards: Sequence[torch.device]) -> str | None:
    room = min(map(free_bytes, cards))
    for (source, target), size in itertools.product(itertools.permutations(cards, 2), _SIZES):
        # Unlike for each pair, since the target's memory may still hold the last pattern.
        sent = torch.arange(1, size + 1, dtype=torch.int32, device="cpu") + (source.index << 24)
        has_room = size == 1 or 4 * sent.nbytes < room
        if has_room and not sent.to(source).to(target).cpu().equal(sent):
            return f"a direct copy from {source} to {target} gave wrong values"
    return None


@functools.cache  # It also keeps the library, with which the kernel would go.
def _copy_through_host() -> object:
    """For the whole process: clipping, loss scaling and the user's code copy between cards too."""

    def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor | None:
        # torch has unwrapped a number, and will not take it back.
        if not isinstance(source, Tensor):
            return target.copy_(torch.tensor(source, dtype=cast(Any, type(source)), device="cpu"))
        if target.is_cuda and source.is_cuda and source.device != target.device:
            return target.copy_(source.cpu())
        return None

    return override_operator("aten", "copy_", copy)


def main() -> None:
    cards = [torch.device(each) for each in sys.argv[2:]]
    for card in cards:
        torch.ones(1, device=card).cpu()
    report_to_parent(READY)
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    try:
        report_to_parent(_try_copies(cards))
    except RuntimeError as error:
        report_to_parent(f"a direct copy raised {summarize(error)}")


if __name__ == "__main__":
    main()
