"""Learners with unequal shares of a module's samples, or none, against one learner."""

import logging.handlers

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.sample_batch import MultiAgentBatch

from anyreduce_rllib import configure
from tests.rllib.learner.test_custom_classes import Normalizing, SkipsTheHook
from tests.rllib.regression import Regression, batch, build, spec
from tests.rllib.runs import OLD_RAY, look, on_each, running, small_ppo, update
from tests.support.machines import ONE_GPU
from tests.support.processes import caught

pytestmark = pytest.mark.parametrize("host", [ONE_GPU], ids=str)

# For each update, each learner's rows of "default_policy" and of "rare".
UPDATES = [
    [(8, 3), (8, 1)],
    [(13, 0), (3, 5)],
    [(8, 2), (8, 0)],
    [(0, 0), (7, 2)],
    [(4, 0), (4, 0)],
    [(0, 0), (0, 0)],
]


class SharesAParameter(Regression):
    """Both modules' losses reach this one, as they would a shared encoder."""

    def compute_loss_for_module(self, *, fwd_out, **kwargs):
        guess = fwd_out["guess"] + self.module["default_policy"].unused[0]
        return super().compute_loss_for_module(fwd_out={"guess": guess}, **kwargs)


class HasItsOwnBackward(Regression):
    """As SAC does, it makes no use of the losses that it is given."""

    def compute_losses(self, **kwargs):
        self.losses = super().compute_losses(**kwargs)
        return self.losses

    def compute_gradients(self, loss_per_module):
        for module in self.module.values():
            module.zero_grad()
        sum(self.losses.values()).backward()
        return {each: each.grad for each in self._params if each.grad is not None}


class Clips(Regression):
    """It counts on DDP, which has averaged the gradients when backward() returns."""

    def compute_gradients(self, loss_per_module):
        gradients = super().compute_gradients(loss_per_module)
        torch.nn.utils.clip_grad_norm_(list(gradients), 0.1)
        return {each: each.grad for each in gradients if each.grad is not None}


class StepsByItself(Regression):
    """It makes a pass for each module that it is given, and steps only those."""

    def _update(self, batch):
        losses = self.compute_losses(fwd_out=self.module.forward_train(batch), batch=batch)
        for module_id, loss in losses.items():
            (optimizer := self.get_optimizer(module_id)).zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_value_(self.module[module_id].parameters(), 0.1)
            optimizer.step()
        return {}, losses, {}


class Accumulates(Regression):
    """It has one optimizer for all modules, which steps on the sum of two updates' gradients."""

    updates = 0

    def configure_optimizers_for_module(self, module_id, config=None):
        if module_id == "rare":  # The last to be added.
            parameters = [
                each
                for name in ("default_policy", "rare")
                for each in self.module[name].parameters()
            ]
            self.register_optimizer(optimizer=torch.optim.SGD(parameters, 0.1), params=parameters)

    def _update(self, batch):
        losses = self.compute_losses(fwd_out=self.module.forward_train(batch), batch=batch)
        sum(losses.values()).backward()
        self.updates += 1
        if self.updates % 2 == 0:
            self.get_optimizer("__all_modules__").step()
            self.get_optimizer("__all_modules__").zero_grad()
        return {}, losses, {}


def train_on_own_shard(learner, shards, **options):
    update(learner, batch=shards[learner._anyreduce.group.rank], **options)


def split(seed, rows):
    """A whole batch, and each learner's shard of it."""
    totals = dict(zip(["default_policy", "rare"], np.sum(rows, axis=0).tolist(), strict=True))
    whole = batch(seed, totals["default_policy"], rare=totals["rare"])
    ends = np.cumsum(rows, axis=0).tolist()
    shards = [
        {name: whole[name][end[i] - own[i] : end[i]] for i, name in enumerate(totals) if own[i]}
        for own, end in zip(rows, ends, strict=True)
    ]
    present = {name: whole[name] for name in totals if totals[name]}
    return MultiAgentBatch(present, 16), [
        MultiAgentBatch(shard, max(own)) for shard, own in zip(shards, rows, strict=True)
    ]


def two_modules(learner_class, num_learners, rare=None):
    config = small_ppo(num_learners=num_learners).training(learner_class=learner_class)
    config.reporting(log_gradients=False)  # Older Rays would hand on no gradients.
    learners = build(configure(config, device="auto", timeout=30) if num_learners else config)
    learners.add_module(module_id="rare", module_spec=rare or spec())
    return learners


def both_weights(learner):
    return [look(learner, name)["weights"] for name in ("default_policy", "rare")]


def against_one_stock_learner(learner_class):
    learners, stock = two_modules(learner_class, 2), two_modules(learner_class, 0)
    learners.set_weights(stock.get_weights())
    stock.set_weights(learners.get_weights())  # That rounds them.
    history = []
    for seed, rows in enumerate(UPDATES):
        whole, shards = split(seed, rows)
        learners.foreach_learner(train_on_own_shard, shards=shards)
        if whole.policy_batches:
            update(stock, batch=whole)
        history.append((on_each(learners, both_weights), on_each(stock, both_weights)[0]))
    seen = rows_seen(learners)
    learners.shutdown()
    return history, seen


def record_rows(learner):
    learner.rows, stock = [], learner.compute_losses

    def compute_losses(*, fwd_out, batch):
        learner.rows.append({name: rows["rewards"].tolist() for name, rows in batch.items()})
        return stock(fwd_out=fwd_out, batch=batch)

    learner.compute_losses = compute_losses


def rows_seen(learners):
    """In minibatches of 2, and in epochs that one learner has no data for."""
    on_each(learners, record_rows)
    shards = split(0, [(2, 0), (4, 9)])[1]
    learners.foreach_learner(train_on_own_shard, shards=shards, minibatch_size=2, num_epochs=1)
    shards = split(0, [(0, 0), (4, 0)])[1]
    learners.foreach_learner(train_on_own_shard, shards=shards, num_epochs=3)
    return on_each(learners, lambda learner: (learner.rows, both_weights(learner)))


def assert_matched_one_learner(history, seen):
    for learners, stock in history:
        torch.testing.assert_close(learners, [stock] * 2, rtol=0, atol=1e-10)
    (first, its_weights), (second, weights) = seen
    assert (len(first), len(second)) == (5 + 3, 5 + 3)  # The first also trains on borrowed rows.
    assert len({row for minibatch in second for row in minibatch.get("rare", ())}) == 9
    torch.testing.assert_close(its_weights, weights, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "learner_class",
    [
        pytest.param(SharesAParameter, marks=pytest.mark.old_releases),
        HasItsOwnBackward,
        pytest.param(Clips, marks=pytest.mark.old_releases),
        StepsByItself,
        Accumulates,
    ],
)
def test_every_sample_counts_as_it_does_for_one_learner(learner_class, in_cluster):
    assert_matched_one_learner(*in_cluster(against_one_stock_learner, learner_class))


def train_where_only_the_second_has_data(learner_class):
    learners = two_modules(learner_class, 2, rare=spec(Normalizing))
    before = on_each(learners, lambda learner: look(learner, "rare"))
    learners.foreach_learner(train_on_own_shard, shards=split(0, [(8, 0), (8, 4)])[1])
    after = on_each(learners, lambda learner: look(learner, "rare"))
    learners.shutdown()
    return before, after


@pytest.mark.exhaustive
def test_buffers_come_from_a_learner_that_had_data(in_cluster):
    before, after = in_cluster(train_where_only_the_second_has_data, Regression)
    assert after[0]["buffers"] == after[1]["buffers"] != before[0]["buffers"]


@pytest.mark.exhaustive
def test_a_custom_update_trains_a_module_that_one_learner_lacks(in_cluster):
    before, after = in_cluster(train_where_only_the_second_has_data, SkipsTheHook)
    assert after[0]["buffers"] == after[1]["buffers"] != before[0]["buffers"]


class InAnotherOrder(StepsByItself):
    """As one does that goes through a set of its modules."""

    def compute_losses(self, **kwargs):
        losses = super().compute_losses(**kwargs).items()
        return dict(sorted(losses, reverse=self._anyreduce.group.rank == 1))


def train_in_unlike_orders():
    learners = two_modules(InAnotherOrder, 2)
    error = caught(update, learners, batch=batch(0, rare=8))
    learners.shutdown()
    return str(error)


@pytest.mark.exhaustive
def test_backward_passes_in_unlike_orders_are_an_error(in_cluster):
    assert "disagree" in in_cluster(train_in_unlike_orders)


class Shifts(MultiAgentEnv):
    """Episodes of 8 steps. "rare" acts in one of every `period`."""

    def __init__(self, config):
        super().__init__()
        self.possible_agents, self.episodes, self.period = ["busy", "rare"], 0, 16
        self.observation_spaces = dict.fromkeys(self.possible_agents, gym.spaces.Box(0, 1, (3,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, gym.spaces.Discrete(2))

    def observe(self):
        return {agent: self.observation_spaces[agent].sample() for agent in self.agents}

    def reset(self, *, seed=None, options=None):
        self.steps, self.episodes = 0, self.episodes + 1
        self.agents = self.possible_agents[: 2 if self.episodes % self.period == 3 else 1]
        return self.observe(), {}

    def step(self, actions):
        self.steps += 1
        rewards = {agent: float(action) for agent, action in actions.items()}
        return self.observe(), rewards, {"__all__": self.steps == 8}, {"__all__": False}, {}


class KeepsWarnings(PPOTorchLearner):
    def build(self):
        super().build()
        self.log = logging.handlers.BufferingHandler(capacity=1000)
        for name in ("ray.rllib", "anyreduce"):
            logging.getLogger(name).addHandler(self.log)


def train_a_rare_policy():
    config = small_ppo(num_learners=2).environment(Shifts).training(learner_class=KeepsWarnings)
    config.multi_agent(policies={"busy", "rare"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    config.training(train_batch_size_per_learner=64, minibatch_size=8, num_epochs=1, kl_target=9)
    with running(configure(config, device="auto", timeout=30).build_algo()) as algorithm:
        learners, runner = algorithm.learner_group, algorithm.env_runner
        stages = [on_each(learners, lambda learner: look(learner, "rare"))]
        for period in (16, 16, 1):  # With 1, it never acts.
            (runner.env if OLD_RAY else runner.env.envs[0]).unwrapped.period = period
            algorithm.train()
            stages.append(on_each(learners, lambda learner: look(learner, "rare")))
        said = on_each(learners, lambda learner: [each.getMessage() for each in learner.log.buffer])
    return stages, said


def assert_trained_when_it_acted(stages, said):
    for first, second in stages:
        assert torch.equal(first["weights"], second["weights"])
        assert first["adapted"] == second["adapted"]
    weights = [stage[0]["weights"] for stage in stages]
    assert [torch.equal(*weights[i : i + 2]) for i in range(3)] == [False, False, True]
    coefficients = [stage[0]["adapted"]["curr_kl_coeffs_per_module"] for stage in stages]
    assert coefficients == pytest.approx([0.2, 0.1, 0.05, 0.05])
    assert [each for own in said for each in own if "Deprecat" not in each] == []


@pytest.mark.old_releases
def test_a_policy_that_reaches_one_learner_is_trained_with_no_warning(in_cluster):
    assert_trained_when_it_acted(*in_cluster(train_a_rare_policy))
