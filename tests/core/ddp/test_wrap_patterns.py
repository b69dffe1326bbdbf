"""wrap() without torch.distributed, on drawn models, outputs and backward passes.

The gradients equal one process's. Only where the ranks do unlike things may there be an error.
"""

import contextlib
import dataclasses
import functools
import random
import types

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

import anyreduce
from tests.support.machines import CPU, Host
from tests.support.processes import run_ranks

RANKS, WIDTH, LAYERS = 2, 3, 3


@dataclasses.dataclass(slots=True)
class Heads:
    first: torch.Tensor
    second: torch.Tensor


# How forward() packs its two results, and how the caller unpacks them.
BOXES = {
    "tuple": (lambda a, b: (a, b), lambda box: box),
    "dict": (lambda a, b: {"heads": [a, b], "n": 2}, lambda box: box["heads"]),
    "dataclass": (Heads, lambda box: (box.first, box.second)),
    "distribution": (lambda a, b: (Normal(a, 1.0), b), lambda box: (box[0].mean, box[1])),
    "object": (
        lambda a, b: types.SimpleNamespace(of=Heads(a, b)),
        lambda box: (box.of.first, box.of.second),
    ),
    "closure": (lambda a, b: lambda: (a, b), lambda box: box()),
}


class Net(nn.Module):
    def __init__(self, draw, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.draw = draw
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH).double() for _ in range(LAYERS))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1).double() for _ in range(3))
        self.scale = nn.Parameter(torch.ones(1, dtype=draw.dtype))
        if draw.tied:
            self.layers[-1].weight = self.layers[0].weight
        self.layers[1].requires_grad_(not draw.frozen)

    def forward(self, x, rank, idle=False):
        pack = BOXES[self.draw.box][0]
        if idle:
            return pack(x.new_zeros(1).requires_grad_(), x.new_zeros(1).requires_grad_())
        for layer, use in zip(self.layers, self.draw.uses[rank], strict=True):
            if use == "plain":
                x = layer(x).tanh()
            elif use != "skipped":
                x = checkpoint(layer, x, use_reentrant=use == "reentrant").tanh()
        self.auxiliary_loss = self.heads[2](x).square().mean()  # Not among the outputs.
        return pack(self.heads[0](x) * self.scale, self.heads[1](x))


class Rank:
    """One rank's part of a draw. Its public methods are the patterns."""

    def __init__(self, draw, rank, nets, models):
        self.draw, self.rank, self.nets, self.models = draw, rank, nets, models
        self.generator, self.step = torch.Generator().manual_seed(rank), 0

    def _forward(self, model=0, **options):
        x = torch.randn(2, WIDTH, generator=self.generator, dtype=torch.float64)
        self.x = x.to(self.nets[0].scale.device).requires_grad_()
        return BOXES[self.draw.box][1](self.models[model](self.x, self.rank, **options))

    def _loss(self, model=0, **options):
        return sum(head.square().mean() for head in self._forward(model, **options))

    def _penalty(self, output):
        (slope,) = torch.autograd.grad(output.sum(), self.x, create_graph=True)
        return slope.square().mean()

    def plain(self):
        self._loss().backward()

    def each_head(self):
        for head in self._forward():
            head.square().mean().backward(retain_graph=True)

    def auxiliary_loss(self):
        self._loss().backward(retain_graph=True)
        self.nets[0].auxiliary_loss.backward()

    def two_forwards_first(self):
        for loss in [self._loss(), self._loss()]:
            loss.backward()

    def accumulation(self):
        with getattr(self.models[0], "no_sync", contextlib.nullcontext)():
            for _ in range(1 + self.rank):
                self.plain()
        self.plain()

    def two_models_in_any_order(self):
        sum(self._loss(model) for model in (self.rank, 1 - self.rank)).backward()

    def unused_forward_on_one_rank(self):
        self.plain()
        if self.rank == self.draw.odd_rank:
            self._forward()

    def one_rank_idles(self):
        # Inside a closure, no one can see what it has returned.
        self._loss(idle=self.rank == self.draw.odd_rank and self.draw.box != "closure").backward()

    def a_pass_raises_and_is_done_again(self):
        loss = self._loss()
        self.x.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss.backward()
        self.plain()

    def penalty(self):
        self._penalty(self._forward()[0]).backward()

    def penalty_after_the_loss(self):
        head = self._forward()[0]
        penalty = self._penalty(head)
        head.mean().backward(retain_graph=True)
        penalty.backward()

    def input_gradient_on_one_rank(self):
        if self.rank == self.draw.odd_rank:
            torch.autograd.grad(self._loss(), self.x)
            self._loss().backward(inputs=[self.x])
        self.plain()

    def output_gradient_on_one_rank(self):
        head = self._forward()[0]
        if self.rank == self.draw.odd_rank:
            torch.autograd.grad(head.square().sum(), head)
        head.mean().backward()

    def no_sync_in_between(self):
        self._forward()
        loss = self.nets[0].auxiliary_loss
        with getattr(self.models[0], "no_sync", contextlib.nullcontext)():
            self.plain()
        loss.backward()

    def chosen_inputs(self):
        self._loss().backward(inputs=list(self.nets[0].heads[1].parameters()))

    def unlike_passes(self):
        loss = self._loss()
        for _ in range(1 + (self.rank == self.step)):
            loss.backward(retain_graph=True)

    def unlike_models(self):
        self._loss(self.rank).backward()

    def unlike_parameters(self):
        self.nets[0].heads[self.rank].requires_grad_(False)
        self.plain()
        self.nets[0].heads.requires_grad_(True)


PATTERNS = [name for name in vars(Rank) if not name.startswith("_")]
UNLIKE = [name for name in PATTERNS if name.startswith("unlike")]
# torch's reentrant checkpoints allow only a plain backward().
NOT_REENTRANT = {"penalty", "penalty_after_the_loss", "input_gradient_on_one_rank", "chosen_inputs"}


def draw_case(seed):
    source = random.Random(seed)
    patterns = source.sample(
        [name for name in PATTERNS if name not in UNLIKE], source.randint(1, 3)
    )
    if seed % 25 == 0:  # Each costs a new group.
        patterns.append(UNLIKE[seed // 25 % len(UNLIKE)])
    uses = ["plain", "skipped", "checkpoint"] + ["reentrant"] * (not NOT_REENTRANT & set(patterns))
    return types.SimpleNamespace(
        seed=seed,
        patterns=patterns,
        box=source.choice(list(BOXES)),
        uses=[source.choices(uses, k=LAYERS) for _ in range(RANKS)],
        dtype=source.choice([torch.float32, torch.float64]),
        tied=source.random() < 0.3,
        frozen=source.random() < 0.3,
        odd_rank=source.randrange(RANKS),
    )


def gradients_of_two_steps(draw, ranks, wrap, device):
    """With several `ranks`, this is one process that takes the mean of their losses."""
    nets = [Net(draw, seed).to(device) for seed in range(2)]
    models = list(map(wrap, nets))
    players = [Rank(draw, rank, nets, models) for rank in ranks]
    parameters, found = [each for net in nets for each in net.parameters()], []
    optimizer = torch.optim.SGD(parameters, lr=0.1 / len(ranks))
    for step in range(2):
        optimizer.zero_grad()
        for player in players:
            player.step = step
            for pattern in draw.patterns:
                getattr(player, pattern)()
        found += [None if p.grad is None else p.grad.cpu() / len(ranks) for p in parameters]
        optimizer.step()
    return found


def outcomes_of(seeds):
    outcomes, group = {}, None
    for seed in seeds:
        group = group or anyreduce.init(timeout=60)
        gradients = functools.partial(gradients_of_two_steps, draw_case(seed), device=group.device)
        try:
            found = gradients([group.rank], group.wrap)
            group.barrier()
            torch.testing.assert_close(
                found, gradients(range(RANKS), lambda net: net), rtol=1e-5, atol=1e-6
            )
        except anyreduce.CollectiveError as error:
            outcomes[seed], group = f"refused: {error}", group.close()
        except (AssertionError, TypeError) as error:
            outcomes[seed] = f"wrong: {error}"
    return outcomes


@pytest.mark.parametrize(
    ("host", "seeds"),
    [(Host(distributed=False), range(150)), (Host(2, distributed=False), range(150, 180))],
    ids=["cpu", "gpus"],
)
def test_gradients_equal_those_of_one_process_or_unlike_ranks_get_an_error(host, seeds):
    for outcomes in run_ranks(outcomes_of, RANKS, seeds, host=host):
        for seed, outcome in outcomes.items():
            assert draw_case(seed).patterns[-1] in UNLIKE, (draw_case(seed), outcome)
            assert outcome.startswith("refused: The ranks disagree"), (draw_case(seed), outcome)
            assert "gradients of model" in outcome


def backward_on_rank_0_alone():
    with anyreduce.init(device="cpu", timeout=60) as group:
        model, found = group.wrap(nn.Linear(1, 1, bias=False)), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([2.0 * step + group.rank])).backward()
            found.append(model.module.weight.grad.item())
            optimizer.step()
            if group.rank == 0:
                model.module(torch.ones(1)).backward()
                with model.no_sync():
                    model(torch.ones(1)).backward()
        return found


@pytest.mark.parametrize("host", [CPU, Host(distributed=False)], ids=str)
def test_as_under_ddp_the_bare_module_and_no_sync_stay_on_their_rank(host):
    assert run_ranks(backward_on_rank_0_alone, 2, host=host) == [[0.5, 2.5, 4.5]] * 2
