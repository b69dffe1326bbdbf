"""The user's own Learner and RLModule, with two learners proved against one stock learner."""

import gc

import pytest
import ray
import torch
from torch import nn

import anyreduce
from anyreduce_rllib import configure, plan_of
from tests.rllib.regression import Regression, Regressor, batch, build, spec
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, small_ppo, update
from tests.support.clusters import cluster
from tests.support.machines import CPU, ONE_GPU, Host
from tests.support.processes import caught, run


class SkipsTheHook(Regression):
    """Correct under stock DDP, which averages inside backward()."""

    def _update(self, batch):
        fwd_out = self.module.forward_train(batch)
        losses = self.compute_losses(fwd_out=fwd_out, batch=batch)
        self.get_optimizer().zero_grad()
        sum(losses.values()).backward()
        self.get_optimizer().step()
        return fwd_out, losses, {}


def against_one_stock_learner(learner_class, config, grad_clip):
    learners = build(config.training(grad_clip=grad_clip))
    stock = build(small_ppo(learner_class=learner_class).training(grad_clip=grad_clip))
    assert on_each(stock, type) == [learner_class]
    assert all(on_each(learners, lambda learner: isinstance(learner, learner_class)))
    stock.set_weights(learners.get_weights())
    for seed in range(3):
        update(learners, batch=batch(seed))
        update(stock, batch=batch(seed))
    return learners, (on_each(learners, look), on_each(stock, look)[0])


def step_by_hand(learner):
    """As an update would that changes parameters without an optimizer."""
    learner.module["default_policy"].layers[2].bias.data += torch.rand(1).item()


def train_on(learners):
    for seed in range(10):
        update(learners, batch=batch(seed))


def train_custom_classes():
    set_before = configure(small_ppo(num_learners=2, learner_class=Regression), device="auto")
    learners, clipped = against_one_stock_learner(Regression, set_before, grad_clip=0.5)
    assert "share a GPU" in plan_of(learners).passed_over["nccl"]
    learners.shutdown()

    set_after = configure(small_ppo(), device=" cuda:0 ")
    set_after.learners(num_learners=2, learner_class=SkipsTheHook)
    learners, skipping = against_one_stock_learner(SkipsTheHook, set_after, grad_clip=None)
    on_each(learners, step_by_hand)
    diverged = caught(train_on, learners)
    learners.shutdown()
    return clipped, skipping, isinstance(diverged, anyreduce.CollectiveError) and str(diverged)


@pytest.mark.gpu
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
def test_two_learners_that_share_a_gpu_match_one_stock_learner_or_say_that_they_do_not(in_cluster):
    clipped, skipping, diverged = in_cluster(train_custom_classes)
    for learners, stock in (clipped, skipping):
        assert [learner["seen_on"] for learner in learners] == [{"GPU 0"}] * 2
        for learner in learners:
            torch.testing.assert_close(learner["weights"], stock["weights"], rtol=0, atol=1e-10)
    assert "no longer one model: parameter 'layers." in diverged


class Normalizing(Regressor):
    def setup(self):
        super().setup()
        self.layers.insert(0, nn.BatchNorm1d(4).double())


class Synchronizing(Regressor):
    def setup(self):
        super().setup()
        self.norm = nn.SyncBatchNorm(4)


def step_another_module_on_each(learner):
    module_id = ["default_policy", "twin"][learner._anyreduce.group.rank]
    return caught(learner.get_optimizer(module_id).step)


def step_unlike_optimizers_on_the_faster_card():
    with cluster(num_gpus=1):
        config = small_ppo(num_learners=2).training(learner_class=Regression)
        learners = build(configure(config, device="cuda:0", timeout=30))
        learners.add_module(module_id="twin", module_spec=spec())
        planned = [rank.physical_gpu for rank in plan_of(learners).ranks]
        seen_on = [learner["seen_on"] for learner in on_each(learners, look)]
        return planned, seen_on, on_each(learners, step_another_module_on_each)


def test_unlike_cards_are_named_and_optimizers_of_one_size_are_told_apart():
    host = Host(2, distributed=False, cards="unlike")
    planned, seen_on, errors = run(step_unlike_optimizers_on_the_faster_card, host=host)
    assert (planned, seen_on) == (["1", "1"], [{"GPU 1"}] * 2)
    assert all(
        "disagree" in str(error) and "gradients of optimizers" in str(error) for error in errors
    )


def train_on_uneven_shards():
    with cluster():
        config = small_ppo(num_learners=2).training(learner_class=Regression)
        config.framework(torch_skip_nan_gradients=True)
        learners = build(configure(config, device="auto", timeout=30), Normalizing)
        learners.add_module(module_id="late", module_spec=spec())
        before = on_each(learners, look)
        poisoned = batch(0)
        poisoned["default_policy"]["rewards"][0] = float("nan")  # In one learner's share.
        update(learners, batch=poisoned)
        for learner in on_each(learners, look):
            assert torch.equal(learner["weights"], before[0]["weights"])
        update(learners, batch=batch(0, rows=17), minibatch_size=4, num_epochs=1)
        update(learners, batch=batch(1, late=8))
        update(learners, batch=batch(2, late=1))  # One learner has no rows for that module,
        update(learners, batch=batch(3, rows=0, late=1))  # and here none at all.
        late = on_each(learners, lambda learner: look(learner, "late"))
        learners.remove_module("late")
        update(learners, batch=batch(4))
        after = on_each(learners, look)
        refusal = caught(learners.add_module, module_id="sync", module_spec=spec(Synchronizing))
    refusal = str(refusal)
    del learners  # Never shut down, which must not start another cluster.
    gc.collect()
    assert not ray.is_initialized()
    return before, after, late, refusal


@pytest.mark.old_releases
@pytest.mark.skipif(ONE_GPU.distributed, reason="needs a torch without torch.distributed")
def test_uneven_shards_a_nan_buffers_and_modules_that_come_and_go():
    before, after, late, refusal = run(train_on_uneven_shards, host=ONE_GPU)
    assert_trained_as_one_model(before, after, ["GPU 0"] * 2)
    assert after[0]["buffers"] != before[0]["buffers"]
    assert [learner["seen_on"] for learner in late] == [{"GPU 0"}] * 2
    assert torch.equal(late[0]["weights"], late[1]["weights"])
    assert "SyncBatchNorm needs torch.distributed" in refusal


class Stuck(Regressor):
    def to(self, *args, **kwargs):
        return self


class InAPlainList(Regressor):
    def setup(self):
        super().setup()
        self.heads = [nn.Linear(1, 1)]


def build_misplaced_modules():
    config = configure(small_ppo(learner_class=Regression), device=0)
    return [caught(build, config.copy(), module_class) for module_class in (Stuck, InAPlainList)]


@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
def test_misplaced_layers_are_named(in_cluster):
    stuck, hidden = in_cluster(build_misplaced_modules)
    with pytest.raises(anyreduce.PlacementError, match="parameter 'unused' is on cpu"):
        raise stuck
    with pytest.raises(anyreduce.PlacementError, match=r"heads\[0\] of RLModule .* is on cpu"):
        raise hidden


class CopiesDreamer(Regressor):
    def setup(self):
        super().setup()
        self.actor = nn.Module()
        self.actor.ema_value_target_pct5 = nn.Parameter(torch.zeros(()), requires_grad=False)

    def _forward(self, batch, **kwargs):
        self.actor.ema_value_target_pct5.data.fill_(torch.as_tensor(batch["obs"]).mean())
        return super()._forward(batch)


def train_a_copy_of_dreamer():
    config = configure(small_ppo(num_learners=2, learner_class=Regression), "cpu")
    learners = build(config, CopiesDreamer)
    update(learners, batch=batch(0))
    means = on_each(learners, lambda each: each.module["default_policy"].actor.state_dict())
    learners.shutdown()
    return [mean["ema_value_target_pct5"].item() for mean in means]


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_module_that_copies_dreamers_percentiles_has_them_averaged(in_cluster):
    whole = batch(0)["default_policy"]["obs"].mean()
    assert in_cluster(train_a_copy_of_dreamer) == pytest.approx([whole] * 2, abs=1e-6)
