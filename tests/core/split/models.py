"""Models whose own code joins tensors across any cut, and their comparison with one card."""

import copy
import dataclasses
import logging

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import anyreduce
from tests.support.machines import Host
from tests.support.processes import run

TWO_CARDS = Host(2, distributed=torch.cuda.device_count() > 1 and torch.distributed.is_available())
WORDS, WIDTH, LENGTH = 23, 8, 5


def on_two_cards(function, *args, host=TWO_CARDS, **kwargs):
    return run(function, *args, host=host, cards_each=2, **kwargs)


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, rows, mask=None):
        rows = self.dropout(self.linear(self.norm(rows)).tanh())
        return rows if mask is None else mask @ rows


class LanguageModel(nn.Module):
    """Residuals in the parent, a long skip, a mask, tied weights, a dict and a loss inside."""

    def __init__(self, *, tied=True, reentrant=None, dropout=0.0):
        super().__init__()
        self.embed, self.reentrant = nn.Embedding(WORDS, WIDTH), reentrant
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH).tril() / LENGTH)
        self.blocks = nn.ModuleList(Block(dropout=dropout) for _ in range(8))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def three_blocks(self, rows, first):
        for block in self.blocks[first : first + 3]:
            rows = rows + block(rows, mask=self.mask)
        return rows

    def forward(self, tokens, labels):
        rows = skip = self.embed(tokens) + self.positions
        for first in (0, 3, 6):  # The cut falls within the second.
            if self.reentrant is None:
                rows = self.three_blocks(rows, first)
            else:
                rows = checkpoint(self.three_blocks, rows, first, use_reentrant=self.reentrant)
        logits = self.head(rows + skip)
        loss = functional.cross_entropy(logits.flatten(0, 1), labels.to(logits.device).flatten())
        return {"loss": loss, "logits": logits, "last": [rows]}

    @staticmethod
    def batch(rows=7):
        tokens = torch.randint(WORDS, (rows, LENGTH))
        labels = tokens.roll(1).masked_fill(tokens % 3 == 0, -100)
        labels[:2] = -100  # One chunk has no labels at all.
        return tokens, labels


def convolutions(before, after):
    layers = nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)
    return nn.Sequential(*layers, nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, widths=(4, 6, 8)):
        super().__init__()
        self.downs = nn.ModuleList(map(convolutions, (3, *widths), widths))
        ups = zip(widths[::-1], (*widths[-2::-1], 3), strict=True)
        self.ups = nn.ModuleList(convolutions(2 * before, after) for before, after in ups)
        self.middle = convolutions(widths[-1], widths[-1])  # It runs before the layers above.

    def forward(self, images):
        skips = []
        for down in self.downs:
            skips.append(down(images))
            images = functional.max_pool2d(skips[-1], 2)
        images = self.middle(images)
        for up in self.ups:
            images = up(torch.cat([functional.interpolate(images, scale_factor=2), skips.pop()], 1))
        return images

    @staticmethod
    def batch(rows=4):
        return (torch.randn(rows, 3, 16, 16, dtype=torch.float64),)


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first, self.second = convolutions(before, after), convolutions(after, after)[:2]
        self.shortcut = nn.Conv2d(before, after, 1) if before != after else nn.Identity()

    def forward(self, images):
        result = self.second(self.first(images))
        result += self.shortcut(images)
        return result.relu_()


class ResNet(nn.Sequential):
    batch = staticmethod(UNet.batch)

    def __init__(self):
        stages = (nn.Sequential(Residual(n, 2 * n), Residual(2 * n, 2 * n)) for n in (2, 4, 8))
        top = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
        super().__init__(convolutions(3, 2), *stages, *top)


class Translator(nn.Module):
    """torch's own layers, which have code for one card in them."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.transformer = nn.Transformer(WIDTH, 2, 2, 2, 16, dropout=0, batch_first=True)

    def forward(self, rows):
        mask = self.transformer.generate_square_subsequent_mask(LENGTH, rows.device, rows.dtype)
        return self.transformer(self.recurrent(rows)[0], rows, tgt_mask=mask) * rows

    @staticmethod
    def batch(rows=6):
        return (torch.randn(rows, LENGTH, WIDTH, dtype=torch.float64),)


@dataclasses.dataclass
class Context:
    scale: torch.Tensor
    seen: list


class Untidy(Block):
    """Reaches other cards' tensors in every way but an argument, and writes to its arguments."""

    def forward(self, rows, context, total):
        context.seen.append(rows)
        total += 1
        rows = super().forward(rows * context.scale + self.table) + self.shared(rows)
        return rows + torch.ones(WIDTH, device="cuda") + context.seen[0]


class UntidyModel(nn.Module):
    batch = staticmethod(Translator.batch)

    def __init__(self):
        super().__init__()
        self.scale, shared = nn.Parameter(torch.rand(WIDTH)), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Untidy() for _ in range(6))
        self.statistics = nn.BatchNorm1d(LENGTH, affine=False)
        for block in self.blocks:
            block.shared, block.table = shared, torch.rand(WIDTH).to("cuda:0")

    def forward(self, rows):
        context, total = Context(self.scale.exp(), []), torch.zeros((), device=rows.device)
        every = rows.new_zeros(len(self.blocks), *rows.shape)
        for number, block in enumerate(self.blocks):
            every[number] = rows = block(rows, context, total).tanh()
            total *= 2
        rows = functional.linear(self.statistics(rows), self.blocks[0].linear.weight.T)
        return Context(rows + sum(context.seen) + every.mean(0) + total / 100, [])


def tensors_in(output):
    output = vars(output) if dataclasses.is_dataclass(output) else output
    return torch.utils._pytree.tree_leaves(output)


def train(model, batch, steps=3):
    """Return all that training shows: outputs, weights and buffers."""
    optimizer, seen = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = tensors_in(model(*batch))
        sum((each - 1).square().mean() for each in outputs).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        seen += outputs
    with torch.inference_mode():
        seen += tensors_in(model.eval()(*batch))
    assert {str(each.device) for each in seen} == {"cuda:0"}
    return on_host({**dict(enumerate(seen)), **model.state_dict()})


def on_host(tensors):
    return {key: each.detach().cpu() for key, each in tensors.items()}


def logged():
    records = []
    (handler := logging.Handler()).emit = lambda record: records.append(record.getMessage())
    logging.getLogger("anyreduce").addHandler(handler)
    return records


def cards_of(model):
    return [each.device.index for each in model.parameters()]


def compare(kind, options=None, **arguments):
    """Train on one card, and split with its batch on the host."""
    torch.manual_seed(0)
    model, batch = kind(**arguments).double(), kind.batch()
    expected = train(copy.deepcopy(model).to("cuda:0"), [each.to("cuda:0") for each in batch])
    found = train(anyreduce.split(model, **options or {}), batch)
    assert set(cards_of(model)) == {0, 1}
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)
