"""The cards' memory adds up, and a model that cannot fit is refused."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import anyreduce
from anyreduce._split.sharing import Need, Row, by_memory, fullness
from tests.core.split.models import Block, UNet, cards_of, logged, on_host, on_two_cards
from tests.support.machines import Host

pytestmark = pytest.mark.exhaustive
MIB = 1 << 20
SMALL = {"memory": "8MiB,4MiB"}


def stack(blocks, width=128):
    """Each block has 65.5 KiB of weights, and five times that in Adam's step."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


def fit(model, rows=2, optimizer=None, steps=3, device="cuda:0"):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), eps=1e-3)
    first = next(model.parameters())
    inputs = torch.randn(rows, len(first), generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs.to(device, first.dtype)).square().mean().backward()
        optimizer.step()
    return optimizer


def peaks():
    return [torch.cuda.max_memory_allocated(card) for card in (0, 1)]


def fill_the_cards():
    messages = logged()
    fit(anyreduce.split(stack(32)))
    return sum(peaks()), messages


@pytest.mark.quick
def test_it_trains_a_model_that_needs_85_percent_of_both_cards():
    used, (plan, measured) = on_two_cards(fill_the_cards, host=Host(2, **SMALL))
    assert used > 0.85 * 12 * MIB
    assert "cuda:0 (simgpu): 7.0 MiB of 8.0 MiB free (88%), for 0 to 21\n" in plan
    assert "cuda:1 (simgpu): 3.2 MiB of 4.0 MiB free (80%), for 22 to 31\n" in plan
    assert "With chunks=4 they work at once" in plan
    assert "first step has been measured" in measured


def freeze_the_front():
    model = stack(60)
    model[:40].requires_grad_(False)
    fit(anyreduce.split(model))
    return [block.linear.weight.device.index for block in model].count(0)


def test_frozen_layers_take_less():
    assert on_two_cards(freeze_the_front, host=Host(2, **SMALL)) == 51


def beside_another_tensor():
    held = torch.empty(6 * MIB, dtype=torch.uint8, device=0)
    return cards_of(anyreduce.split(stack(12))).count(0) // 4, len(held)


def test_shares_follow_the_memory_that_is_free():
    assert on_two_cards(beside_another_tensor, host=Host(2, **SMALL))[0] == 4


class Funnel(nn.Sequential):
    """As in a convolutional network, the first layers have most activations."""

    def forward(self, rows):
        for number, block in enumerate(self):
            rows = block(rows[:8] if number == 8 else rows)
        return rows


def outgrow_the_first_plan(resume):
    """By its weights, the first card has all eight of the layers that see many rows."""
    model, messages = Funnel(*stack(16, 32)).double(), logged()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.Adam(each.parameters(), eps=1e-3) for each in (twin, model)]
    anyreduce.split(model)
    before = cards_of(model)
    for each, optimizer, device in zip((twin, model), optimizers, ("cpu", 0), strict=True):
        if resume:
            fit(each, 8, optimizer, device=device)
        fit(each, 1200, optimizer, device=device)
    assert cards_of(model).count(0) < before.count(0)
    assert "have moved" in messages[-1]
    torch.testing.assert_close(on_host(model.state_dict()), twin.state_dict(), rtol=0, atol=1e-10)


@pytest.mark.parametrize("resume", [False, True], ids=["first step", "a later, larger batch"])
def test_layers_move_with_their_optimizer_state_where_activations_need_the_room(resume):
    on_two_cards(outgrow_the_first_plan, resume, host=Host(2, memory="5MiB"))


def keep_the_graph():
    model = anyreduce.split(Funnel(*stack(16, 32)).double())
    before, output = cards_of(model), model(torch.ones(1200, 32).double())
    output.sum().backward(retain_graph=True)
    assert cards_of(model) == before
    output.square().sum().backward()
    assert cards_of(model) != before


def test_layers_wait_to_move_until_the_graph_is_finished_with():
    on_two_cards(keep_the_graph, host=Host(2, memory="5MiB"))


def refuse():
    import simgpu

    def refusal(work):
        with pytest.raises(anyreduce.PlacementError, match="does not fit") as caught:
            work()
        return str(caught.value)

    too_large = stack(200)
    messages = [refusal(lambda: anyreduce.split(too_large))]
    assert set(cards_of(too_large)) == {None}
    assert "forward" not in vars(too_large)
    messages.append(refusal(lambda: anyreduce.split(stack(100), shares=(1, 3))))
    messages.append(refusal(lambda: fit(anyreduce.split(stack(50)))))
    messages.append(refusal(lambda: fit(anyreduce.split(stack(16)), 700)))
    model = anyreduce.split(stack(50))
    fit(model, optimizer=torch.optim.SGD(model.parameters()))
    assert [card["bytes_spilled"] for card in simgpu.counters()] == [0, 0]
    model = anyreduce.split(stack(16))
    messages.append(refusal(lambda: fit(model, 3000)))  # A single layer's tensors fill a card.
    fit(model, 50)
    return messages


def test_what_cannot_fit_is_refused_before_a_card_spills():
    host = Host(2, when_full="spills", **SMALL)
    weights, shares, state, activations, far_more = on_two_cards(refuse, host=host)
    assert "It needs 12.8 MiB for weights." in weights
    assert "cuda:1 would need at least 4.8 MiB, and has 4.0 MiB free" in shares
    assert "Leave out `shares`" in shares
    assert "6.4 MiB for the optimizer's state" in state
    assert "11.7 MiB for activations" in activations
    assert "activations take over" in far_more
    assert all("activation checkpointing" in each for each in (weights, state, activations))


class TwoTowers(nn.Sequential):
    def forward(self, rows):
        return self[0](rows)


def fit_awkward_shapes():
    def large_block():
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))

    models = [
        nn.Sequential(*stack(10), nn.Linear(128, 2400)),  # Its head fits only the first card.
        nn.Sequential(*(large_block() for _ in range(5))),  # Four and one do not fit.
        TwoTowers(stack(4), stack(60)),  # The second tower never has gradients.
    ]
    while models:
        fit(anyreduce.split(models.pop()))


def test_a_model_that_some_plan_fits_is_not_refused():
    on_two_cards(fit_awkward_shapes, host=Host(2, **SMALL))


class Keeping(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("sums", [parameter.grad * 0])[0].add_(parameter.grad)


def move_under_two_optimizers():
    model = anyreduce.split(Funnel(*stack(16, 32)).double())
    before = cards_of(model)
    optimizers = [kind(model.parameters()) for kind in (Keeping, torch.optim.Adam)]
    for rows in 8, 1200:
        for optimizer in optimizers:
            fit(model, rows, optimizer, steps=1)
    assert cards_of(model) != before


def test_every_optimizers_state_moves_whatever_its_form():
    on_two_cards(move_under_two_optimizers, host=Host(2, memory="5MiB"))


class Strided(torch.autograd.Function):
    """As attention does with its mask, it insists on the strides that it saved."""

    @staticmethod
    def forward(ctx, rows):
        ctx.save_for_backward(mask := rows[None, :, 1:-2].expand(3, -1, -1))
        ctx.found = mask.stride(), mask.cpu()
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        (mask,) = ctx.saved_tensors
        assert (mask.stride(), mask.cpu().equal(ctx.found[1])) == (ctx.found[0], True)
        return gradient


def offload_a_view():
    import simgpu

    model = anyreduce.split(Funnel(*stack(16, 32)).double())
    model[7].register_forward_hook(lambda *call: Strided.apply(call[-1]))
    output = model(torch.randn(1200, 32).double())
    assert simgpu.counters()[0]["bytes_sent"] > 3 * 1200 * 32 * 8
    output.sum().backward()


def test_an_activation_that_waits_on_the_host_keeps_its_strides():
    on_two_cards(offload_a_view, host=Host(2, memory="5MiB"))


def always_keep_the_graph():
    model, messages = anyreduce.split(Funnel(*stack(16, 32)).double()), logged()
    for _ in range(10):
        model(torch.ones(1200, 32).double()).sum().backward(retain_graph=True)
    return [each for each in messages if "a graph is always kept" in each]


def test_it_gives_up_on_a_move_that_cannot_be_made_and_says_so():
    host = Host(2, memory="5MiB", when_full="spills")  # A card's thread may free a graph late.
    assert len(on_two_cards(always_keep_the_graph, host=host)) == 1


def slice_a_dataset():
    dataset = torch.ones(5 * MIB // 32, 8, device=0)
    model = anyreduce.split(stack(4, 8))
    before = cards_of(model)
    model(dataset[:4]).sum().backward()
    assert cards_of(model) == before


def test_a_batch_is_not_as_large_as_the_dataset_that_it_is_a_slice_of():
    on_two_cards(slice_a_dataset, host=Host(2, memory="6MiB,3MiB"))


def keep_an_average(is_copied):
    model = anyreduce.split(UNet().double(), chunks=2)
    before, _ = cards_of(model), is_copied and copy.deepcopy(model)
    model(*model.batch()).sum().backward()
    return cards_of(model) == before


@pytest.mark.parametrize("is_copied", [False, True])
def test_layers_move_for_speed_unless_the_model_has_been_copied(is_copied):
    assert on_two_cards(keep_an_average, is_copied) == is_copied


def count_bytes(chunks):
    import simgpu

    model = anyreduce.split(stack(8), chunks=chunks)
    optimizer = fit(model)
    before = [card["bytes_sent"] for card in simgpu.counters()]
    fit(model, 2, optimizer, steps=1)
    return [card["bytes_sent"] - b for card, b in zip(simgpu.counters(), before, strict=True)]


@pytest.mark.parametrize("chunks", [1, 2])
def test_only_activations_and_their_gradients_cross(chunks):
    # Each way, one crosses the cut, and one is the output on its way back.
    assert on_two_cards(count_bytes, chunks, host=Host(2, **SMALL)) == [2 * (2 * 128 * 4)] * 2


@given(st.lists(st.integers(1, 100), min_size=1, max_size=9), st.integers(1, 9), st.integers(1, 9))
@pytest.mark.quick
def test_no_cut_leaves_the_fullest_card_less_full(sizes, first, second):
    row, rooms = Row([Need(size) for size in sizes], Need()), [first, second]
    cuts = ([0] * cut + [1] * (len(sizes) - cut) for cut in range(len(sizes) + 1))
    best = min(fullness(row.totals(places, 2), rooms) for places in cuts)
    assert fullness(row.totals(by_memory(row, rooms), 2), rooms) == pytest.approx(best)
