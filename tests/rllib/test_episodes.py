"""Sharing episodes out among learners keeps them whole, and their rows in order."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch

from anyreduce_rllib import configure
from anyreduce_rllib._episodes import WholeBatch, share_out
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import OLD_RAY, on_each, running, small_ppo, update
from tests.rllib.twins import Game, Walk
from tests.support.machines import CPU


def episode(steps, module_id):
    columns = {"observations": [0] * (steps + 1), "actions": [0] * steps, "rewards": [0] * steps}
    return SingleAgentEpisode(**columns, module_id=module_id, len_lookback_buffer=0)


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from([None, "a", "b"])), max_size=20),
    st.integers(1, 4),
)
def test_shares_are_even_runs_of_whole_episodes_or_the_whole_batch(drawn, learners):
    episodes = [episode(*each) for each in drawn]
    shares = share_out(episodes, learners)
    assert len(shares) == learners
    if isinstance(shares[0], WholeBatch):
        assert all(share == episodes for share in shares)
        assert isinstance(pickle.loads(pickle.dumps(shares[0])), WholeBatch)
        return
    for module_id in (None, "a", "b"):
        joined = [each for share in shares for each in share if each.module_id == module_id]
        assert joined == [each for each in episodes if each.module_id == module_id]
    steps = [sum(map(len, share)) for share in shares]
    assert 0 < min(steps) <= max(steps) <= 1.25 * np.mean(steps)


def test_a_replay_sample_is_split_evenly_for_each_module():
    sample = [episode(1, module_id) for module_id in "a" * 8 + "b" * 8]
    shares = ["".join(each.module_id for each in share) for share in share_out(sample, 2)]
    assert shares == ["aaaabbbb"] * 2


class Records(PPOTorchLearner):
    rows = ()

    def compute_loss_for_module(self, *, batch, **kwargs):
        real, self.batch = batch["loss_mask"], {"both": batch}
        columns = batch["obs"][real][:, 0].tolist(), batch["value_targets"][real].tolist()
        self.rows = [*self.rows, *zip(*columns, strict=True)]
        return super().compute_loss_for_module(batch=batch, **kwargs)


def rows_of_each_learner(learners, episodes):
    (learners.update_from_episodes if OLD_RAY else learners.update)(
        episodes=copy.deepcopy(episodes)
    )
    return on_each(learners, lambda learner: vars(learner).pop("rows", []))


def share_batches(model):
    def build(learners):
        config = small_ppo(num_learners=learners).training(learner_class=Records, lr=0.0)
        rules = {"longest": 12, "in_turns": "use_lstm" not in model}  # Stock cannot do both.
        config.environment(Game, env_config=rules, disable_env_checking=True)
        config.multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
        runner = MultiAgentEnvRunner(config=config.rl_module(model_config=model))
        config = configure(config, timeout=60) if learners else config
        return runner, config.build_learner_group(spaces=runner.get_spaces())

    (runner, stock), (_, two) = build(0), build(2)
    two.set_weights(stock.get_weights())
    np.random.seed(0)
    batches = [runner.sample(num_timesteps=steps) for steps in (5, 9, 20, 7, 60, 6, 13, 31)]
    found = [[rows_of_each_learner(each, batch) for each in (stock, two)] for batch in batches]
    processed = MultiAgentBatch(on_each(stock, lambda learner: learner.batch)[0], 31)
    update(two, batch=processed)
    found.append([found[-1][0], on_each(two, lambda learner: learner.rows)])
    two.shutdown()
    return found


@pytest.mark.old_releases
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("model", [{}, {"use_lstm": True, "max_seq_len": 2}], ids=["MLP", "LSTM"])
def test_two_learners_get_the_steps_and_targets_of_one(model, in_cluster):
    for (whole,), (first, second) in in_cluster(share_batches, model | {"fcnet_hiddens": [4]}):
        assert min(len(first), len(second)) > 0
        np.testing.assert_allclose(sorted(first + second), sorted(whole), atol=1e-5)


class Lottery(Walk):
    """A transition's TD error is its reward, to within a few percent."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1000.0 * np.random.randint(1, 100), *rest


class TwoLotteries(Game):
    def __init__(self, config):
        super().__init__(config)
        self.walk = Lottery(config)


def rewards_and_priorities(learners):
    rules = {"longest": 4, "in_turns": False}
    config = CONFIGS["DQN"]().environment(TwoLotteries, env_config=rules).training(lr=0.0)
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    config.training(replay_buffer_config={"type": "MultiAgentPrioritizedEpisodeReplayBuffer"})
    config.replay_buffer_config |= {"alpha": 0.6, "beta": 0.4}
    with running(configure(config.learners(num_learners=learners)).build_algo()) as algorithm:
        buffer, rewards, priorities = algorithm.local_replay_buffer, {}, {}
        sample, update_priorities = buffer.sample, buffer.update_priorities

        def watch_sample(*args, **kwargs):
            episodes = sample(*args, **kwargs)
            for each in episodes:
                rewards.setdefault(each.module_id, []).append(abs(each.get_return()))
            return episodes

        def watch_priorities(values, module_id):
            priorities.setdefault(module_id, []).extend(values)
            update_priorities(values, module_id)

        buffer.sample, buffer.update_priorities = watch_sample, watch_priorities
        algorithm.train()
    return rewards, priorities


@pytest.mark.old_releases
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("learners", [0, 2])
def test_each_transition_gets_its_own_priority(learners, in_cluster):
    rewards, priorities = in_cluster(rewards_and_priorities, learners)
    for module_id in "ab":
        np.testing.assert_allclose(priorities[module_id], rewards[module_id], atol=50)
