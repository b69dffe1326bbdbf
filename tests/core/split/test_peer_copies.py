"""Direct copies between cards are tried first, and are not used if they are broken."""

import pytest
import torch

import anyreduce
from tests.core.split.models import LanguageModel, compare, logged, on_two_cards
from tests.support.machines import Host

pytestmark = pytest.mark.exhaustive


def train_and_copy():
    import simgpu

    messages = logged()
    anyreduce.split(LanguageModel())
    before = sum(card["peer_copies"] for card in simgpu.counters())
    for chunks in 1, 2:
        compare(LanguageModel, {"chunks": chunks})  # Its clipping copies norms between cards.
    assert torch.ones(4, device=0).to(1).tolist() == [1] * 4
    return messages[0], sum(card["peer_copies"] for card in simgpu.counters()) - before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("corrupt", "cuda:0 to cuda:1 gave wrong values"), ("hang", "hung for 2 s")],
)
def test_broken_copies_go_through_the_host(fault, cause, empty_cache):
    host, env = Host(2, peer_copies=fault), {"ANYREDUCE_PROBE_TIMEOUT": 2}
    message, direct = on_two_cards(train_and_copy, host=host, env=env)
    assert "go through the host" in message
    assert cause in message
    assert direct == 0


def test_sound_copies_are_direct():
    message, direct = on_two_cards(train_and_copy, host=Host(2, peer_copies="working"))
    assert "is split over 2 GPUs" in message
    assert direct > 0
