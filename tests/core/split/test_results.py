"""A split model's code is unchanged, and its results are one card's."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyreduce
from tests.core.split.models import (
    Block,
    LanguageModel,
    ResNet,
    Translator,
    UNet,
    UntidyModel,
    cards_of,
    compare,
    on_host,
    on_two_cards,
    train,
)
from tests.support.machines import ONE_GPU, Host
from tests.support.processes import run

pytestmark = [pytest.mark.gpu, pytest.mark.exhaustive]


@pytest.mark.parametrize(
    "kind",
    [pytest.param(LanguageModel, marks=pytest.mark.quick), UNet, ResNet, Translator, UntidyModel],
)
def test_training_gives_one_cards_result(kind):
    on_two_cards(compare_with_each_share, kind)


def compare_with_each_share(kind):
    for shares in None, (1, 3), (3, 1):
        compare(kind, {"shares": shares})


def over_three_cards():
    torch.manual_seed(0)
    model, batch = LanguageModel().double(), LanguageModel.batch()
    expected = train(copy.deepcopy(model).cuda(), [each.cuda() for each in batch])
    for chunks in 1, 3:
        split = anyreduce.split(copy.deepcopy(model), [0, 2, 1], chunks=chunks)
        assert list(dict.fromkeys(cards_of(split))) == [0, 2, 1]
        torch.testing.assert_close(train(split, batch), expected, rtol=0, atol=1e-10)


def test_three_cards_in_the_order_given():
    run(over_three_cards, host=Host(3), cards_each=3)


def on_one_card():
    model, batch = ResNet().double(), ResNet.batch()
    expected = train(copy.deepcopy(model).cuda(), [each.cuda() for each in batch])
    torch.testing.assert_close(train(anyreduce.split(model, chunks=2), batch), expected)


def test_on_one_gpu_it_is_the_plain_model():
    run(on_one_card, host=ONE_GPU)


def gradients_with_dropout(reentrant, chunks, around_all=False):
    torch.manual_seed(0)
    model, batch = LanguageModel(reentrant=reentrant, dropout=0.5).double(), LanguageModel.batch()
    anyreduce.split(model, shares=(1, 1), chunks=chunks)  # Each card has its own random numbers.
    for _ in range(3):  # The first is measured.
        output = checkpoint(model, *batch, use_reentrant=False) if around_all else model(*batch)
        output["loss"].backward()
    return on_host({name: each.grad for name, each in model.named_parameters()})


def recompute(chunks):
    expected = gradients_with_dropout(None, chunks)
    for reentrant, around_all in (True, False), (False, False), (None, True):
        found = gradients_with_dropout(reentrant, chunks, around_all)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


@pytest.mark.quick
@pytest.mark.parametrize("chunks", [1, 3])
def test_checkpointing_across_the_cut_repeats_dropout_on_both_cards(chunks):
    on_two_cards(recompute, chunks)


class Forking(nn.Sequential):
    """Its checkpoint has a result on each card, so both cards' threads ask for it at once."""

    def forward(self, rows):
        def both(rows):
            early = self[0](rows)
            return early.sin(), super(Forking, self).forward(early)

        return sum(checkpoint(both, rows, use_reentrant=False))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return rows @ weight

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return gradient @ weight.T, rows.flatten(0, 1).T @ gradient.flatten(0, 1)


class Fused(nn.Sequential):
    """A custom Function and a write through an index, with operands from both cards."""

    def forward(self, rows):
        late, both = super().forward(rows), torch.stack([rows, rows])
        both[late.isfinite().all().long()].add_(late)
        return Product.apply(late, self[0].linear.weight) + both.prod(0)


class Counting(Block):
    def forward(self, rows, counts):
        counts.data[:4].add_(1)
        return super().forward(rows) * counts.clone()


class WritesThroughData(nn.Module):
    """Such writes change no version, in a layer or between two."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(Counting() for _ in blocks)

    def forward(self, rows):
        counts = rows.new_ones(8)
        alias = counts.data
        for block in self.blocks:
            rows = block(rows, counts)
            alias.mul_(0.9)
        return rows + counts


def partly_scripted(*blocks):
    scripted = torch.jit.script(nn.Linear(8, 8))
    blocks[-1].forward = torch.sin  # As a library that patches a layer does.
    return nn.Sequential(*blocks[:-2], scripted, *blocks[-2:])


def compare_stack(kind):
    def make():
        torch.manual_seed(0)
        return kind(*(Block() for _ in range(6))).double()

    batch = Translator.batch()
    expected = train(make().cuda(), [batch[0].cuda()], steps=10)
    found = train(anyreduce.split(make()), batch, steps=10)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("kind", [Forking, Fused, WritesThroughData, partly_scripted])
def test_code_that_is_not_plain_python_and_operators(kind):
    on_two_cards(compare_stack, kind)


def checkpoint_around_the_model():
    model, found = nn.Sequential(*(Block() for _ in range(4))).double(), []
    rows = torch.randn(8, 2, 8, dtype=torch.float64, device=0)
    for each in copy.deepcopy(model).cuda(), anyreduce.split(model, chunks=4):
        for number in range(3):  # Two rows of two: the first call is cut unevenly.
            each.train(number > 0)
            if number == 1:
                each(rows)
            checkpoint(lambda x, m=each: m(x).sin().sum(), rows, use_reentrant=False).backward()
        found.append([parameter.grad.cpu() for parameter in each.parameters()])
    torch.testing.assert_close(*found, rtol=0, atol=1e-10)


def test_a_checkpoint_around_the_model_cuts_its_batch_the_same_way_again():
    on_two_cards(checkpoint_around_the_model)


class Choosing(Block):
    def forward(self, rows, others):
        return super().forward(rows) + others[0]


def change_what_a_layer_reaches():
    model = anyreduce.split(nn.Sequential(*(Choosing() for _ in range(4))))
    last, rows = model[-1], torch.ones(8, device=0)
    with torch.no_grad():
        expected = last(rows, [rows.to(1)])
        torch.testing.assert_close(last(rows, [rows]), expected)
        last.linear.weight = nn.Parameter(last.linear.weight.to(0))
        torch.testing.assert_close(last(rows, [rows.to(1)]), expected)


def test_a_layer_that_was_self_contained_may_later_reach_another_card():
    on_two_cards(change_what_a_layer_reaches)


def under_autocast():
    torch.manual_seed(0)
    model, batch, found = LanguageModel(reentrant=False), LanguageModel.batch(), []
    for each in copy.deepcopy(model).cuda(), anyreduce.split(model):
        optimizer, scaler = torch.optim.SGD(each.parameters(), 0.1), torch.GradScaler(init_scale=8)
        for _ in range(2):
            with torch.autocast("cuda", torch.float16):
                output = each(*(tensor.cuda() for tensor in batch))
            scaler.scale(output["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
        assert output["logits"].dtype == torch.float16
        found.append(on_host(each.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=2e-3)


def test_autocast_and_a_loss_scaler():
    on_two_cards(under_autocast)


def penalize_gradients():
    model, found = nn.Sequential(*(Block() for _ in range(6))).double(), []
    rows = torch.randn(4, 8, dtype=torch.float64, device="cuda:0", requires_grad=True)
    splits = (anyreduce.split(copy.deepcopy(model), chunks=chunks) for chunks in (1, 2))
    for each in copy.deepcopy(model).cuda(), *splits:
        (slopes,) = torch.autograd.grad(each(rows).sum(), rows, create_graph=True)
        slopes.square().sum().backward()
        found.append([parameter.grad.cpu() for parameter in each.parameters()])
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=1e-10)


def test_a_gradient_of_a_gradient():
    on_two_cards(penalize_gradients)


class Packing(nn.Sequential):
    def forward(self, rows, lengths, weights):
        packed = nn.utils.rnn.pack_padded_sequence(super().forward(rows), lengths, batch_first=True)
        return packed.data * weights


def mix_host_and_card():
    model, rows = Packing(*(Block() for _ in range(4))), torch.randn(2, 3, 8)
    inputs = torch.tensor([3, 2]), torch.rand(8)
    expected = model(rows, *inputs)
    torch.testing.assert_close(anyreduce.split(model)(rows.cuda(), *inputs).cpu(), expected)


def test_beside_a_gpu_input_one_on_the_host_moves_only_if_it_must():
    on_two_cards(mix_host_and_card)


def move_and_convert():
    model, batch = anyreduce.split(LanguageModel()), LanguageModel.batch()
    cards, expected = cards_of(model), model(*batch)["logits"].detach().cpu()
    moves = [model.cuda, lambda: model.to("cuda:1"), lambda: nn.ModuleList([model]).to(0)]
    moves += [lambda: model.blocks.to("cuda:0"), lambda: model.to("cuda:0", torch.float64)]
    for move in moves:
        move()
        assert cards_of(model) == cards
    assert {each.dtype for each in model.parameters()} == {torch.float64}
    torch.testing.assert_close(model.float().cpu()(*batch)["logits"], expected)
    assert cards_of(model.to("cuda:0")) == cards
    assert model.head.weight is model.embed.weight
    torch.testing.assert_close(model(*batch)["logits"].cpu(), expected)


def test_to_and_cuda_keep_the_split_and_restore_it_after_cpu():
    on_two_cards(move_and_convert)


def copy_and_save():
    model, batch = anyreduce.split(LanguageModel().double()), LanguageModel.batch()
    twin, block = copy.deepcopy(model), copy.deepcopy(model.blocks[-1])
    expected = on_host({"logits": model(*batch)["logits"]})
    torch.save(model, whole := io.BytesIO())
    torch.save(model.state_dict(), state := io.BytesIO())
    assert b"anyreduce" not in whole.getvalue() + state.getvalue()
    train(model, batch)

    loaded = torch.load(io.BytesIO(whole.getvalue()), "cpu", weights_only=False)
    other = anyreduce.split(LanguageModel().double(), shares=(1, 4))
    other.load_state_dict(torch.load(io.BytesIO(state.getvalue())))
    assert cards_of(twin) == cards_of(model) != cards_of(other)
    for each in twin, loaded, other:
        torch.testing.assert_close(on_host({"logits": each(*batch)["logits"]}), expected)
    assert block(torch.ones(8, dtype=torch.float64)).device.index == 0


def test_copies_are_their_own_and_files_open_without_us_or_with_other_shares():
    on_two_cards(copy_and_save)


def delete():
    def held():
        return [torch.cuda.memory_allocated(card) for card in (0, 1)]

    def use(**options):
        model = anyreduce.split(LanguageModel(reentrant=False), **options)
        for _ in range(2):
            model(*model.batch())["loss"].backward()
        model(*model.batch(20))  # It is measured, and has no backward pass.

    use()  # A real card's libraries keep workspaces.
    use(chunks=2)
    gc.collect()
    gc.disable()
    before = held()
    for options in {}, {"chunks": 2}:
        use(**options)
        assert held() == before


def test_a_deleted_model_frees_its_memory_at_once():
    on_two_cards(delete)


def overwrite_a_saved_tensor():
    model = anyreduce.split(nn.Sequential(*(Block() for _ in range(4))))
    output = model(torch.ones(8)[None].cuda().requires_grad_())
    with torch.no_grad():
        model[0].linear.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_the_measured_step_checks_saved_tensors_as_torch_does():
    on_two_cards(overwrite_a_saved_tensor)
