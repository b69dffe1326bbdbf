"""A batch in chunks gives the whole batch's result, or is refused."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.nn import functional

import anyreduce
from tests.core.split.models import (
    WIDTH,
    Block,
    LanguageModel,
    Translator,
    compare,
    on_two_cards,
)
from tests.support.machines import Host

pytestmark = pytest.mark.exhaustive


def compare_in_chunks():
    for chunks in 2, 4, 100:
        compare(LanguageModel, {"chunks": chunks})
    compare(LanguageModel, {"chunks": 3}, tied=False, reentrant=False)
    compare(LanguageModel, {"chunks": 3}, reentrant=True)
    compare(Translator, {"chunks": 4})


@pytest.mark.gpu
def test_training_in_uneven_chunks_gives_one_cards_result():
    on_two_cards(compare_in_chunks)


class Scoring(nn.Sequential):
    def forward(self, rows, labels, loss, *extra):
        return loss(super().forward(rows), labels, *extra)


def accumulated(scores, labels):
    total = torch.zeros((), dtype=scores.dtype, device=labels.device)
    total += functional.nll_loss(scores, labels)
    total += scores.square().mean()
    return total


CLASS_WEIGHTS = torch.arange(1.0, WIDTH + 1, dtype=torch.float64)
CLASS_WEIGHTS_MEAN = CLASS_WEIGHTS.mean()
JOINED = {
    "a mean": lambda scores, _: scores.square().mean(),
    "of some rows": lambda scores, labels: scores[labels > 2].mean(),
    "ignored labels": lambda *pair: functional.cross_entropy(*pair, ignore_index=1),
    "class weights": lambda s, y: functional.cross_entropy(s, y, CLASS_WEIGHTS.to(s.device)),
    "smoothed": lambda *pair: functional.cross_entropy(*pair, label_smoothing=0.1),
    "a sum": lambda *pair: functional.cross_entropy(*pair, reduction="sum"),
    "a root": lambda scores, _: functional.mse_loss(scores, scores.detach().cos()).sqrt(),
    "two terms": lambda s, y: nn.CrossEntropyLoss()(s, y) + 0.3 * s.abs().mean(),
    "halved": lambda scores, _: 0.5 * scores.mean() + scores.exp().mean() / 3,
    "a masked mean": lambda s, y: (s[:, 0] * (y > 2)).sum() / (y > 2).sum().clamp(min=1),
    "times a constant tensor": lambda scores, _: scores.mean() * CLASS_WEIGHTS_MEAN,
    "in place": accumulated,
    "stacked": lambda s, y: torch.stack([s.mean(), s.exp().mean(), s.sin().mean()]),
    "rows": lambda s, y: (functional.cross_entropy(s, y, reduction="none"), s.flatten(), None, 3),
}
REFUSED = {
    "a sum over the chunk's size": lambda s, y: functional.nll_loss(s, y, reduction="sum") / len(y),
    "a mean times it": lambda scores, _: scores.mean() * len(scores),
    "any other sum": lambda scores, _: scores.sum(),
    "over a sum of weights": lambda s, _: (s * CLASS_WEIGHTS.cuda()).sum() / CLASS_WEIGHTS.sum(),
    "a sum for each feature": lambda scores, _: scores.square().sum(0).mean(),
    "a maximum": lambda scores, _: {"top": scores.max()},
    "a Python number": lambda scores, _: (scores, scores.mean().item()),
    "rows that are not first": lambda scores, _: scores.T,
    "as many layers as rows": lambda scores, _: torch.stack([scores] * 3),
    "a mean for each feature": lambda scores, _: scores[:, :3].mean(0),
}


def score(model, rows, *arguments):
    torch.manual_seed(1)
    inputs = torch.randn(rows, WIDTH, dtype=torch.float64), torch.arange(rows) % WIDTH
    model.zero_grad()
    output = model(*(each.cuda() for each in inputs), *arguments)
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    return output, [each.grad.cpu() for each in model.parameters()]


def join_losses():
    whole = Scoring(*(Block() for _ in range(4))).double()
    split = anyreduce.split(copy.deepcopy(whole), chunks=3)
    whole.cuda()

    def per_item(scores, labels, items):
        return functional.cross_entropy(scores, labels, reduction="sum") / items

    cases = {name: (loss,) for name, loss in JOINED.items()}
    cases |= {"items": (per_item, 9), "a tensor of items": (per_item, torch.tensor(9).cuda())}
    for rows in 9, 11:
        for name, arguments in cases.items():
            found, expected = (score(each, rows, *arguments) for each in (split, whole))
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-10, msg=name)
        for name, loss in REFUSED.items():
            split = anyreduce.split(split, chunks=3)  # What one call has shown holds for the model.
            with pytest.raises(anyreduce.OptionError, match=r"cannot be joined.*\n.*chunks=1"):
                pytest.fail(f"{name} gave {score(split, rows, loss)[0]}")


@pytest.mark.gpu
@pytest.mark.quick
def test_a_loss_is_joined_rightly_or_refused():
    on_two_cards(join_losses)


class Keeping(nn.Sequential):
    def forward(self, rows):
        rows = super().forward(rows)
        self[0].penalty = rows.square().mean()
        return rows


def keep_a_loss():
    model = anyreduce.split(Keeping(*(Block() for _ in range(4))), chunks=2)
    with pytest.raises(anyreduce.OptionError, match=r"attribute 0\.penalty keeps a loss"):
        model(torch.ones(4, WIDTH))


def test_a_loss_that_is_left_in_an_attribute_is_refused():
    on_two_cards(keep_a_loss)


class Head(nn.Linear):
    def forward(self, rows):
        return 0.5 * super().forward(rows).square().mean()


def run_a_single_row_first():
    model = nn.Sequential(*(Block() for _ in range(4)), Head(WIDTH, 2)).double()
    rows = torch.randn(8, WIDTH, dtype=torch.float64)
    expected = [model(rows[:count]).item() for count in (1, 8, 8)]
    anyreduce.split(model, chunks=4)
    sizes = []
    model[0].register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with torch.no_grad():
        assert [model(rows[:count]).item() for count in (1, 8, 8)] == pytest.approx(expected)
    return sizes


def test_a_scaled_loss_is_tried_once_on_uneven_chunks_also_inside_a_layer():
    assert on_two_cards(run_a_single_row_first) == [1, 2, 2, 4, 2, 2, 2, 2]


class Normalized(LanguageModel):
    """The start of a chunk writes a buffer that its end reads, on the same card."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, tokens, labels):
        self.seen += 1
        return super().forward(tokens, labels)["logits"] / self.seen


def write_a_buffer():
    model, batch = Normalized().double(), Normalized.batch(4)
    twin = copy.deepcopy(model)
    expected = torch.cat([twin(*(each[rows] for each in batch)) for rows in ([0, 1], [2, 3])])
    torch.testing.assert_close(anyreduce.split(model, chunks=2)(*batch).cpu(), expected)


@pytest.mark.gpu
def test_chunks_take_turns_where_they_write_a_buffer():
    on_two_cards(write_a_buffer)


class Counting(nn.Sequential):
    def forward(self, rows, *_):
        self.sizes.append(len(rows))
        return super().forward(rows)


def cut_inputs():
    model, found = anyreduce.split(Counting(*(Block() for _ in range(4))), chunks=2), []
    rows = torch.ones(3, WIDTH)
    for extra in {"same": rows, "whole": rows[0]}, ["a", "b", "c"], list(rows), object():
        model.sizes = []
        model(rows, extra)
        found.append(model.sizes)
    model.sizes = []
    model(nn.Parameter(rows.cuda()))
    return [*found, model.sizes]


def test_a_call_with_inputs_that_may_hide_rows_runs_whole():
    assert on_two_cards(cut_inputs) == [[2, 1], [3], [3], [3], [3]]


def see_the_order(tied):
    """Return whether the first card had begun the last chunk before the second had the first."""
    model = anyreduce.split(LanguageModel(tied=tied), chunks=2)
    batch, events = [each.cuda() for each in LanguageModel.batch()], []
    model(*batch)["loss"].backward()

    def hold_up(*_):
        with torch.cuda.device(1):
            torch.cuda._sleep(1_000_000_000)
            events.append(torch.cuda.current_stream().record_event())

    def mark(*_):
        events.append(torch.cuda.current_stream(0).record_event())

    model.blocks[1].register_forward_hook(mark)
    model.blocks[-2].register_forward_hook(hold_up)
    model(*batch)
    _, first_on_second_card, second_on_first_card, _ = events
    while not second_on_first_card.query():
        time.sleep(0.001)
    return not first_on_second_card.query()


@pytest.mark.gpu
def test_the_first_card_does_not_wait_for_a_chunk_that_will_come_back_to_it():
    assert on_two_cards(see_the_order, tied=True)


def share_by_speed(chunks):
    model = anyreduce.split(nn.Sequential(*(Block(64) for _ in range(14))), chunks=chunks)
    for _ in range(2):
        model(torch.ones(2, 64)).sum().backward()
    return [block.linear.weight.device.index for block in model].count(0)


@pytest.mark.parametrize(
    ("chunks", "memory", "on_the_faster"), [(2, None, 10), (1, None, 7), (2, "800KiB,8MiB", 8)]
)
def test_with_chunks_shares_follow_speed_where_memory_allows(chunks, memory, on_the_faster):
    host = Host(2, speed="25M,10M", memory=memory)
    assert on_two_cards(share_by_speed, chunks, host=host) == on_the_faster
