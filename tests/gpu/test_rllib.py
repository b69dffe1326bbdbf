import pytest

from anyreduce_rllib import configure
from tests.gpu.cards import each_backend, places
from tests.rllib.runs import assert_trained_as_one_model, small_ppo, train

pytestmark = pytest.mark.gpu


def train_two_learners(device, backend):
    return train(configure(small_ppo(num_learners=2), device=device, backend=backend))


@each_backend
def test_two_learners_stay_one_model(host, device, backend, in_cluster):
    plan, before, after = in_cluster(train_two_learners, device, backend)
    reported = [f"GPU {rank.physical_gpu}" for rank in plan.ranks]
    assert (plan.backend, sorted(reported)) == (backend, places(host))
    assert_trained_as_one_model(before, after, reported)
