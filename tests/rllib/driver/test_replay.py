"""Replay buffers in checkpoints, and the warm-up that fills one which was left out."""

import os

import numpy as np
import psutil
import pytest
from ray import cloudpickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

import anyreduce
from anyreduce_rllib import configure, restore
from anyreduce_rllib._driver.replay import _save
from tests.rllib.algorithms import CONFIGS
from tests.rllib.learner.test_shares import Shifts
from tests.rllib.runs import on_each, running
from tests.support.machines import CPU
from tests.support.processes import caught

pytestmark = pytest.mark.parametrize("host", [CPU], ids=str)


def with_two_policies(buffer):
    config = CONFIGS["DQN"]().environment(Shifts)
    config.multi_agent(policies={"busy", "rare"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    priorities = {"alpha": 0.6, "beta": 0.4} if "Prioritized" in buffer else {}
    config.replay_buffer_config = {"type": buffer, **priorities}
    return config


BUFFERS = {
    "prioritized": CONFIGS["DQN"],
    "plain": lambda: CONFIGS["SAC"]().training(
        replay_buffer_config={"type": "EpisodeReplayBuffer"}
    ),
    "multi-agent": lambda: with_two_policies("MultiAgentEpisodeReplayBuffer"),
    "multi-agent, prioritized": lambda: with_two_policies(
        "MultiAgentPrioritizedEpisodeReplayBuffer"
    ),
}


def a_sample(algorithm):
    buffer = algorithm.local_replay_buffer
    buffer.rng = np.random.default_rng(0)
    episodes = buffer.sample(num_items=16, n_step=1, gamma=0.9, beta=0.4, sample_episodes=True)
    getattr(buffer, "_module_to_last_sampled_indices", {}).clear()
    columns = [
        (each.get_observations(), each.get_extra_model_outputs("weights")) for each in episodes
    ]
    return buffer.get_num_timesteps(), columns


def steps_of_adam(algorithm):
    def steps(learner):
        states = learner.get_optimizers_for_module("default_policy")[0][1].state.values()
        return max((int(state["step"]) for state in states), default=0)

    return on_each(algorithm.learner_group, steps)[0]


def save_the_buffer(name):
    config = BUFFERS[name]().training(store_buffer_in_checkpoints=True)
    config.training(replay_buffer_config={"capacity": 150})
    with running(configure(config).build_algo()) as algorithm:
        for _ in range(2):
            algorithm.train()
        path, saved = algorithm.save_to_path(os.path.abspath("saved")), a_sample(algorithm)
        copied = cloudpickle.loads(cloudpickle.dumps(algorithm.local_replay_buffer))
        assert copied.get_num_timesteps() == saved[0]
    with running(Algorithm.from_checkpoint(path)) as resumed:
        opened = a_sample(resumed)
        for _ in range(2):  # It fills up, and evicts what was restored.
            resumed.train()
    larger = {"replay_buffer_config": {"capacity": 5000}}
    with running(restore(path, overrides=larger)) as resized:
        kept = resized.local_replay_buffer.get_num_timesteps(), resized.local_replay_buffer.capacity
        resized.train()
    return saved, opened, kept


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=pytest.mark.old_releases if name == "prioritized" else pytest.mark.exhaustive,
        )
        for name in BUFFERS
    ],
)
def test_a_stored_buffer_gives_the_same_samples_and_can_be_resized(name, in_cluster):
    saved, opened, kept = in_cluster(save_the_buffer, name)
    np.testing.assert_equal(opened, saved)
    assert saved[0] >= 128
    assert kept == (saved[0], 5000)


class KeepsItsOwnBuffer(PPO):
    def setup(self, config):
        super().setup(config)
        self.replay_buffer = EpisodeReplayBuffer(100)


def save_a_subclass_with_a_buffer():
    config = CONFIGS["PPO"]()
    config.store_buffer_in_checkpoints = True
    with running(KeepsItsOwnBuffer(configure(config))) as algorithm:
        algorithm.replay_buffer.add(episodes := algorithm.env_runner.sample(num_timesteps=20))
        path = algorithm.save_to_path(os.path.abspath("saved"))
    with running(restore(path)) as resumed:
        return [
            np.concatenate([each.get_observations() for each in kept])
            for kept in (episodes, resumed.replay_buffer.episodes)
        ]


@pytest.mark.exhaustive
def test_a_buffer_that_a_subclass_keeps_is_saved(in_cluster):
    saved, opened = in_cluster(save_a_subclass_with_a_buffer)
    assert len(saved) > 20
    np.testing.assert_equal(opened, saved)


class CopiesThePrioritized(EpisodeReplayBuffer):
    def __init__(self, capacity, alpha):
        super().__init__(capacity)
        self._alpha = alpha


@pytest.mark.exhaustive
def test_a_users_own_buffer_is_saved_with_the_layout_that_earlier_releases_gave_it(host):
    """Under any other, a stored buffer would be taken for resized, and lose its priorities."""
    assert _save(CopiesThePrioritized(50, 0.6))["layout"] == ["CopiesThePrioritized", 50, 0.6]


def resume_without_the_buffer():
    config = CONFIGS["DQN"]().training(num_steps_sampled_before_learning_starts=100)
    config.reporting(min_sample_timesteps_per_iteration=0)
    steps, path = [], os.path.abspath("saved")
    algorithm = configure(config).build_algo()
    for iterations, overrides in [(2, {"store_buffer_in_checkpoints": True}), (1, None), (1, None)]:
        with running(algorithm):
            for _ in range(iterations):
                steps.append((len(algorithm.local_replay_buffer), steps_of_adam(algorithm)))
                for _ in range(8):  # Of 8 steps, and at most one update.
                    algorithm.train()
            assert algorithm.config.num_steps_sampled_before_learning_starts == 100
            algorithm.save_to_path(path)
        algorithm = restore(path, overrides=overrides)
    with running(algorithm):
        return [*steps, (len(algorithm.local_replay_buffer), steps_of_adam(algorithm))]


def test_without_its_buffer_a_run_warms_up_again_also_across_a_second_restore(in_cluster):
    assert in_cluster(resume_without_the_buffer) == [(0, 0), (64, 0), (0, 4), (64, 4), (128, 7)]


def die_before_averaging(learner):
    learner.postprocess_gradients = lambda _: psutil.Process().kill()


def follow_the_recipe():
    config = configure(CONFIGS["DQN"]().learners(num_learners=2))
    with running(config.build_algo()) as algorithm:
        algorithm.train()
        # By then, the survivor has logged the TD errors of its half of a batch.
        algorithm.learner_group.foreach_learner(die_before_averaging, remote_actor_ids=[0])
        assert isinstance(caught(algorithm.train), anyreduce.CollectiveError)
        before, path = (
            len(algorithm.local_replay_buffer),
            algorithm.save_to_path(os.path.abspath("saved")),
        )
    with running(restore(path, num_learners=0)) as resumed:
        after, steps = len(resumed.local_replay_buffer), steps_of_adam(resumed)
        resumed.train()
        return before, after, steps_of_adam(resumed) - steps


def test_the_checkpoint_after_a_lost_learner_has_the_buffer_and_trains_at_once(in_cluster):
    assert in_cluster(follow_the_recipe) == (72, 72, 8)
