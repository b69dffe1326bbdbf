import pytest

from anyreduce_rllib import configure
from tests.rllib.runs import assert_trained_as_one_model, cluster, small_ppo, train
from tests.support.machines import Host
from tests.support.processes import run


def train_on_a_shared_card(backend):
    with cluster():
        return train(configure(small_ppo(num_learners=2), device="cuda:0", backend=backend))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_two_learners_on_one_card_stay_one_model(backend):
    plan, before, after = run(train_on_a_shared_card, backend, host=Host(1))
    assert plan.backend == backend
    assert_trained_as_one_model(before, after, ["GPU 0"] * 2)
