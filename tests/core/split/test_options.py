"""What users type for split()."""

import re

import pytest
import torch
from torch import nn

import anyreduce
from tests.core.split.models import ResNet, cards_of, on_two_cards
from tests.support.processes import run

pytestmark = pytest.mark.exhaustive
REFUSED = [
    ({"chunks": 0}, "chunks=0 is not a number of pieces"),
    ({"chunks": "4"}, "chunks='4' is not a number of pieces"),
    ({"shares": "2:1"}, "as in shares=(2, 1)"),
    ({"shares": (1, 0)}, "a positive number for each GPU"),
    ({"shares": {0: 2, 1: 1}}, "a positive number for each GPU"),
    ({"shares": (1, 1, 1)}, "shares has 3 numbers, for 2 GPUs"),
    ({"devices": [0, 0]}, "List each GPU once"),
    ({"devices": []}, "List each GPU once"),
    ({"devices": ["cpu", 0]}, "List each GPU once"),
    ({"devices": [0, 2]}, "this process sees 2 GPUs"),
    ({"devices": 3}, "this process sees 2 GPUs"),
]


def try_options():
    for options, message in REFUSED:
        with pytest.raises(anyreduce.AnyReduceError, match=re.escape(message)):
            anyreduce.split(ResNet(), **options)
    for model, message in [(nn.LazyLinear(2), "lazy layers"), (ResNet, "and not a type")]:
        with pytest.raises(anyreduce.OptionError, match=message):
            anyreduce.split(model)
    spellings = 2, "0, 1", range(2), ["cuda:0", torch.device("cuda", 1)], [1, 0], [1], 1
    model = ResNet()  # Each split replaces the last.
    return [list(dict.fromkeys(cards_of(anyreduce.split(model, each)))) for each in spellings]


def test_options_work_as_typed_or_name_the_cause():
    assert on_two_cards(try_options) == [[0, 1]] * 4 + [[1, 0], [1], [0]]


def split_with_no_gpu():
    with pytest.raises(anyreduce.PlacementError, match="A split was asked for, but"):
        anyreduce.split(ResNet())


def test_with_no_gpu_it_raises():
    run(split_with_no_gpu)
