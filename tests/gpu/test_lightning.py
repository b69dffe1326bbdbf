import pytest
import torch

from anyreduce_lightning import AnyReduceStrategy
from tests.gpu.cards import each_backend, places
from tests.lightning.models import assert_matches_one_process, train
from tests.support.processes import run_script

pytestmark = pytest.mark.gpu


def train_on_two_ranks(device, backend):
    if device == "cuda":
        return train(strategy=AnyReduceStrategy(backend), devices=2)
    return train(strategy=AnyReduceStrategy(backend, parallel_devices=[torch.device(device)] * 2))


@each_backend
def test_two_ranks_match_one_process(host, device, backend):
    results = run_script(train_on_two_ranks, 2, device, backend, host=host)
    assert [result["seen_on"] for result in results] == [{place} for place in places(host)]
    assert results[0]["plan"].backend == backend
    assert_matches_one_process(results)
