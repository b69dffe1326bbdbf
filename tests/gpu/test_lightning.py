import pytest
import torch

from anyreduce_lightning import AnyReduceStrategy
from tests.lightning.models import assert_matches_one_process, train
from tests.support.machines import Host
from tests.support.processes import run_script


def train_on_a_shared_card(backend):
    strategy = AnyReduceStrategy(backend, parallel_devices=[torch.device("cuda:0")] * 2)
    return train(strategy=strategy)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_two_ranks_on_one_card_match_one_process(backend):
    results = run_script(train_on_a_shared_card, 2, backend, host=Host(1))
    assert [result["seen_on"] for result in results] == [{"GPU 0"}] * 2
    assert results[0]["plan"].backend == backend
    assert_matches_one_process(results)
