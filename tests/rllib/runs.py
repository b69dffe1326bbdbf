"""Small runs, and what their learners really hold."""

import contextlib

import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.learner.learner import Learner

import anyreduce_rllib
from tests.support.machines import placement, weights

OLD_RAY = not hasattr(Learner, "update")
ADAPTED = ("curr_kl_coeffs_per_module", "curr_log_alpha", "moving_avg_sqd_adv_norms_per_module")


def small_ppo(**learners):
    # No seed: learners start apart, so the initial broadcast matters.
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .learners(**learners)
        .training(train_batch_size_per_learner=128, minibatch_size=32, num_epochs=2)
        .rl_module(model_config={"fcnet_hiddens": [16]})
    )


@contextlib.contextmanager
def running(algorithm):
    try:
        yield algorithm
    finally:
        algorithm.stop()


def update(learners, **arguments):
    """Older Rays have another name for it."""
    return (learners.update_from_batch if OLD_RAY else learners.update)(**arguments)


def on_each(learner_group, function):
    return [result.get() for result in learner_group.foreach_learner(function)]


def look(learner, module_id="default_policy"):
    # IMPALA's and APPO's threads are stopped between the same two updates.
    sync = getattr(learner, "_anyreduce", None)
    with sync.between_updates() if sync else contextlib.nullcontext():
        module = learner.module[module_id]
        adapted = {name: getattr(learner, name) for name in ADAPTED if hasattr(learner, name)}
        return {
            "seen_on": placement(module),
            "weights": weights(module),
            "buffers": [buffer.tolist() for buffer in module.buffers()],
            "adapted": {name: values[module_id].tolist() for name, values in adapted.items()},
        }


def train(config):
    """The plan, and each learner's parameters before and after an iteration."""
    with running(config.build_algo()) as algorithm:
        before = on_each(algorithm.learner_group, look)
        reported, plan = algorithm.train()["anyreduce"], anyreduce_rllib.plan_of(algorithm)
        assert (reported["device"], reported["backend"]) == (plan.ranks[0].device, plan.backend)
        assert (reported["communication_share"] > 0) == (len(plan.ranks) > 1)
        return plan, before, on_each(algorithm.learner_group, look)


def assert_trained_as_one_model(before, after, places):
    assert [learner["seen_on"] for learner in after] == [{place} for place in places]
    assert not torch.equal(after[0]["weights"], before[0]["weights"])
    assert all(torch.equal(learner["weights"], after[0]["weights"]) for learner in after)
    for part in ("buffers", "adapted"):
        assert all(learner[part] == after[0][part] for learner in after)


def optimizer_state(learners):
    state = learners.get_state(components="learner/optimizer")["learner"]["optimizer"]
    return {name: optimizer["state"]["state"] for name, optimizer in state.items()}
