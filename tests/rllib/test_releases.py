"""The short check that `nox -s every_ray` makes of each release of Ray."""

import pytest

from anyreduce_rllib import configure
from tests.rllib.algorithms import CONFIGS
from tests.rllib.learner.test_shares import (
    SharesAParameter,
    against_one_stock_learner,
    assert_matched_one_learner,
)
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, running, small_ppo, train
from tests.rllib.test_algorithms import train_until_it_moves
from tests.rllib.test_twins import Draw, assert_twins_agree, run_draw
from tests.support.clusters import living_actors
from tests.support.machines import Host
from tests.support.processes import wait_until

pytestmark = [pytest.mark.exhaustive, pytest.mark.every_ray]


def train_with_pauses(name):
    config = configure(CONFIGS[name]().learners(num_learners=2), device="cuda", timeout=30)
    with running(config.build_algo()) as algorithm:
        stages = [train_until_it_moves(algorithm)]
        for _ in range(5):  # Each look pauses APPO's threads.
            algorithm.train()
            on_each(algorithm.learner_group, look)
        algorithm.restore_from_path(algorithm.save_to_path())
        stages.append(train_until_it_moves(algorithm))
    wait_until(lambda: not living_actors())
    return stages


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("PPO", Host(2, distributed=False)),
        ("APPO", Host(2, distributed=False)),
        ("APPO", Host(2, nccl="absent")),  # Here Ray finds a process group, and may use it.
    ],
    ids=str,
)
def test_two_learners_train_and_resume(name, host, in_cluster):
    for before, after in in_cluster(train_with_pauses, name):
        places = [place for learner in before for place in learner["seen_on"]]
        assert sorted(places) == ["GPU 0", "GPU 1"]
        assert_trained_as_one_model(before, after, places)


def train_locally():
    return train(configure(small_ppo(num_gpus_per_learner=1)))


@pytest.mark.parametrize("host", [Host(2, distributed=False)], ids=str)
def test_a_local_learner_takes_its_gpu(in_cluster):
    """Up to Ray 2.42, stock trains it on the CPU in silence."""
    _, before, after = in_cluster(train_locally)
    assert_trained_as_one_model(before, after, ["GPU 0"])


@pytest.mark.parametrize("host", [Host(2, distributed=False)], ids=str)
def test_uneven_shares_match_one_learner(in_cluster):
    assert_matched_one_learner(*in_cluster(against_one_stock_learner, SharesAParameter))


@pytest.mark.parametrize("host", [Host(2, distributed=False)], ids=str)
@pytest.mark.parametrize(
    "draw",
    [
        Draw("PPO", "in turns", 90, 2, True, "layer", "clips"),
        Draw("DQN", "at once", 6, 0, True, "policy", "scheduled"),
    ],
    ids=str,
)
def test_whole_runs_agree(draw, in_cluster):
    assert_twins_agree(in_cluster(run_draw, draw, (0, 2)), draw.frozen)
