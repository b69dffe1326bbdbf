"""In float64, a PPO update through the fast paths is stock's, for any settings and edge cases."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from anyreduce_rllib import configure
from anyreduce_rllib._fast.paths import paths_of
from tests.rllib.fast.jobs import reported
from tests.rllib.runs import OLD_RAY, update
from tests.support.processes import run

pytestmark = [pytest.mark.exhaustive, pytest.mark.old_releases]

MODULE, ROWS = "default_policy", 21
DRAWS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "actions": st.sampled_from([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))]),
        "masked": st.booleans(),
        "impossible": st.sampled_from([None, "earlier", "both"]),
        "model": st.fixed_dictionaries(
            {
                "fcnet_hiddens": st.sampled_from([[5], [20, 4]]),
                "head_fcnet_hiddens": st.sampled_from([[], [3]]),
                "fcnet_activation": st.sampled_from(["tanh", "relu", "linear", "silu"]),
                "vf_share_layers": st.booleans(),
                "free_log_std": st.booleans(),
                "log_std_clip_param": st.sampled_from([0.1, 20.0]),
            }
        ),
        "training": st.fixed_dictionaries(
            {
                "use_critic": st.booleans(),
                "use_kl_loss": st.booleans(),
                "entropy_coeff": st.sampled_from([0.0, 0.3]),
                "clip_param": st.sampled_from([0.05, 5.0]),
                "vf_clip_param": st.sampled_from([0.5, float("inf")]),
            }
        ),
    }
)


def batch_of(draw):
    torch.manual_seed(draw["seed"])
    is_discrete = isinstance(draw["actions"], gym.spaces.Discrete)
    shapes = {"obs": (3,), "action_dist_inputs": (3 if is_discrete else 4,), "actions": (2,)}
    shapes |= dict.fromkeys(["action_logp", "advantages", "value_targets"], ())
    rows = {name: torch.randn(ROWS, *shape, dtype=torch.float64) for name, shape in shapes.items()}
    if is_discrete:
        rows["actions"] = torch.randint(2, (ROWS,), dtype=torch.int32)
        if draw["impossible"]:
            rows["action_dist_inputs"][:, 2] = -torch.inf
    if draw["masked"]:
        rows["loss_mask"] = torch.arange(ROWS) % 5 > 0
    return MultiAgentBatch({MODULE: SampleBatch(rows)}, ROWS)


def after_two_updates(draw, *, ours):
    is_discrete = isinstance(draw["actions"], gym.spaces.Discrete)
    model = draw["model"] | ({"free_log_std": False} if is_discrete else {})
    config = PPOConfig().training(lr=0.05, **draw["training"]).rl_module(model_config=model)
    config.add_default_connectors_to_learner_pipeline = False
    spaces = {MODULE: (gym.spaces.Box(-9, 9, (3,)), draw["actions"])}
    spec = config.get_multi_rl_module_spec(spaces=spaces)
    config = configure(config) if ours else config
    torch.manual_seed(0)
    learner = config.learner_class(config=config, module_spec=spec)
    learner.build()
    module, batch = learner.module[MODULE].double(), batch_of(draw)
    if draw["impossible"] == "both" and is_discrete:
        module.pi.net.mlp[-1].bias.data[2] = -1e30
    np.random.seed(0)
    for _ in range(2):  # The first leaves the batch shuffled.
        sizes = {"minibatch_size": 8, "num_epochs": 2, "shuffle_batch_per_epoch": True}
        results = update(learner, batch=batch, **sizes)
    gradients = {name: copy.copy(each.grad) for name, each in module.named_parameters()}
    paths = paths_of(learner).take_used()
    return gradients, reported({"learners": results}), paths


@settings(max_examples=60)
@given(DRAWS)
def compare(draw):
    gradients, metrics, paths = after_two_updates(draw, ours=True)
    stocks_gradients, stocks_metrics, _ = after_two_updates(draw, ours=False)
    torch.testing.assert_close(gradients, stocks_gradients, rtol=1e-7, atol=1e-10)
    assert metrics == pytest.approx(stocks_metrics, rel=1e-5, abs=1e-7, nan_ok=True)
    is_plain = draw["model"]["fcnet_activation"] != "silu"
    assert {"minibatches", "mlp_training" if is_plain else "ppo_loss"} <= paths


def compare_all():
    compare()


@pytest.mark.skipif(OLD_RAY, reason="it turns every batch into float32")
def test_the_gradients_and_metrics_are_stocks():
    run(compare_all, env={"RAY_ENABLE_AUTO_CONNECT": 0})
