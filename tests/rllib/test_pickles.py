"""A whole Learner in a pickle, as opposed to its checkpoint."""

import pickle
import sys
from pathlib import Path

import pytest
import ray
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.util.metrics import Metric

from tests.released.stored import learner_state
from tests.support.processes import run

# Release 0.1.0 wrote this, as ray.cloudpickle.dumps((a local PPO Learner, its learner_state())).
RELEASED = Path(__file__).with_name("learner-0.1.0.pickle")


def open_and_update():
    released, expected = pickle.loads(RELEASED.read_bytes())
    return expected, *before_and_after_an_update(released)


def before_and_after_an_update(released):
    episodes = SingleAgentEnvRunner(config=released.config).sample(num_timesteps=32)
    opened = learner_state(released)
    for each in vars(released).values():
        if isinstance(each, Metric):  # Ray's metrics lose their tags in a pickle.
            each.set_default_tags({"rllib": "learner"})
    released.update(episodes=episodes)
    return opened, learner_state(released)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Ray pickles Python's bytecode")
@pytest.mark.skipif(ray.__version__ < "2.61", reason="it is from a newer Ray")
def test_a_learner_that_a_release_pickled_opens_whole_and_trains():
    expected, opened, updated = run(open_and_update)
    assert opened == expected
    assert updated["weights"] != opened["weights"]
