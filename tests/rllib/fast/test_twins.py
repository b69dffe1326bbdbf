"""With the fast paths, episodes, weights, metrics and the calls of a user's code are stock's."""

import contextlib
import functools
import inspect
import re
import textwrap

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors import common, learner, module_to_env
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy import sample_batch

from anyreduce._versions import RAY
from anyreduce_rllib._fast.paths import PATHS
from tests.rllib.fast import users_code
from tests.rllib.fast.jobs import (
    CNN,
    LSTM,
    MODEL,
    STEPS,
    Job,
    dqn_job,
    run_job,
    run_with_twin,
    sac_job,
    small,
    two_agents,
)
from tests.rllib.twins import assert_agree
from tests.support.machines import CPU, ONE_GPU

SAMPLING = "observations action_sampling actions unbatching"
PLAIN = f"{SAMPLING} mlp_inference metrics value_pass minibatches mlp_training fused_adam"
GENERAL = f"{SAMPLING} modes metrics value_pass minibatches ppo_loss fused_adam"
SHARED = MODEL | {"vf_share_layers": True}
BOX = gym.spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))
NESTED = gym.spaces.Dict(move=gym.spaces.Discrete(3), force=BOX)
# Older Rays switch no modes, take no metrics after a minibatch, and put infos in a train batch.
SINCE = {"modes": "2.55", "metrics": "2.45", "mlp_training": "2.45", "transitions": "2.43"}
# They also go past forward_exploration() where there are several modules.
TWO = "action_sampling copies minibatches mlp_training" + " mlp_inference" * RAY.is_at_least("2.55")


def with_pieces(config, **pieces):
    return config.env_runners(
        **{f"{name}_connector": lambda *_, kind=kind, **__: kind() for name, kind in pieces.items()}
    )


def with_module(module_class):
    return small().rl_module(rl_module_spec=RLModuleSpec(module_class, model_config=MODEL))


def scheduled():
    config = small(model=SHARED | {"fcnet_activation": "relu"})
    config.training(lr=[[0, 0.03], [3 * STEPS, 0.001]], entropy_coeff=[[0, 0.5], [3 * STEPS, 0.0]])
    return config.training(kl_coeff=2.0, kl_target=1e-5, grad_clip=0.3)


def compiled():
    options = {"what_to_compile": "complete_update", "dynamo_backend": "eager", "dynamo_mode": None}
    config = small().framework(torch_compile_learner=True)
    return config.update_from_dict({f"torch_compile_learner_{k}": v for k, v in options.items()})


def remote(learners):
    config = small().env_runners(num_env_runners=2).learners(num_learners=learners)
    return config.training(minibatch_size=10, entropy_coeff=0.1)


JOBS = {
    "plain": Job(small, f"{PLAIN} weights"),
    "scheduled": Job(scheduled, PLAIN),
    "bare": Job(lambda: small().training(use_critic=False, use_kl_loss=False), PLAIN),
    "frozen": Job(small, PLAIN, prepare=users_code.freeze_a_layer),
    "continuous": Job(
        lambda: small(actions=BOX).training(entropy_coeff=0.1),
        PLAIN,
        prepare=users_code.limit_the_deviation,
    ),
    "clipped": Job(
        lambda: small(actions=BOX).environment(normalize_actions=False, clip_actions=True), PLAIN
    ),
    "nested actions": Job(lambda: small(actions=NESTED), "copies actions ppo_loss", "mlp_training"),
    "nested observations": Job(
        lambda: with_pieces(small(observations=NESTED), env_to_module=FlattenObservations), PLAIN
    ),
    "float64": Job(lambda: small(observations=gym.spaces.Box(0, 1, (2,), np.float64)), PLAIN),
    "filter": Job(lambda: with_pieces(small(), env_to_module=MeanStdFilter), PLAIN),
    "LSTM": Job(lambda: small(model=MODEL | LSTM), GENERAL, stock_is_right=False),
    "shared LSTM": Job(lambda: small(model=LSTM | SHARED), GENERAL, stock_is_right=False),
    "images": Job(lambda: small(model=CNN, observations=gym.spaces.Box(0, 1, (5, 5, 2))), GENERAL),
    "greedy": Job(lambda: small().env_runners(explore=False), "copies actions", "action_sampling"),
    "compiled": Job(compiled, f"{SAMPLING} minibatches", "mlp_training"),
    "two agents": Job(two_agents, TWO),
    "in turns": Job(functools.partial(two_agents, in_turns=True), TWO),
    "DQN": Job(dqn_job, "observations copies actions metrics weights transitions fused_adam"),
    "SAC": Job(sac_job, "observations copies actions metrics weights transitions fused_adam"),
    "one remote learner": Job(functools.partial(remote, 1), PLAIN),
    "two learners": Job(functools.partial(remote, 2), PLAIN),
    # The user's code:
    "writes observations": Job(
        lambda: with_pieces(small(), env_to_module=users_code.WritesObservations),
        "copies action_sampling actions mlp_inference mlp_training",
        "observations",
    ),
    "flips actions": Job(
        lambda: with_pieces(small(), module_to_env=users_code.FlipsActions),
        "observations action_sampling mlp_training",
        "actions",
    ),
    "callback": Job(lambda: small().callbacks(users_code.Meddles), PLAIN),
    "loss": Job(
        lambda: small().training(learner_class=users_code.AddsToTheLoss),
        f"{SAMPLING} minibatches ppo_loss",
        "mlp_training",
    ),
    "step": Job(
        lambda: small().training(learner_class=users_code.WatchesTheStep, grad_clip=9), PLAIN
    ),
    "module": Job(
        functools.partial(with_module, users_code.MixesRows),
        f"{SAMPLING} modes minibatches ppo_loss",
        "mlp_inference mlp_training value_pass",
    ),
    "distribution": Job(
        functools.partial(with_module, users_code.Tempered),
        "observations copies actions minibatches",
        "action_sampling ppo_loss mlp_training",
    ),
    "method": Job(small, "action_sampling", "mlp_inference", users_code.replace_a_method),
    "loop": Job(
        lambda: small().training(learner_class=users_code.LoopsItself),
        "value_pass ppo_loss",
        "minibatches mlp_training",
    ),
    "DQN's loss": Job(
        lambda: dqn_job().training(learner_class=users_code.ScalesItsRewards, double_q=False),
        "transitions",
    ),
    "hook": Job(small, "ppo_loss", "mlp_training", prepare=users_code.hook_a_gradient),
}
ON_EVERY_RAY = "continuous", "LSTM", "two agents", "DQN"
ON_A_GPU = "plain", "continuous", "LSTM", "images", "two agents", "nested actions", "DQN's loss"


def run_named(name):
    return run_with_twin(JOBS[name])


def run_on_a_gpu(name):
    config = JOBS[name].config().env_runners(num_gpus_per_env_runner=0.5)
    job = Job(lambda: config.copy(), prepare=JOBS[name].prepare)
    return run_with_twin(job, "cuda")


def assert_served_as_its_twin(job, stages, paths, twin):
    for stage in stages:
        assert stages[stage].pop("types") == twin[stage].pop("types")
    assert_agree(stages, twin, "with the fast paths")
    expected = {name for name in job.uses.split() if RAY.is_at_least(SINCE.get(name, "2"))}
    assert (expected - paths, paths & set(job.avoids.split())) == (set(), set())


def case(name):
    tier = pytest.mark.quick if name == "scheduled" else pytest.mark.exhaustive
    older = [pytest.mark.every_ray, pytest.mark.old_releases] if name in ON_EVERY_RAY else []
    return pytest.param(name, marks=[tier, *older])


@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("name", [case(name) for name in JOBS])
def test_a_job_equals_its_twin(name, in_cluster):
    if name == "loop" and not RAY.is_at_least("2.53"):
        pytest.skip("that Learner is written for newer Rays")
    assert_served_as_its_twin(JOBS[name], *in_cluster(run_named, name))


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_job_on_a_gpu_equals_its_twin(name, in_cluster):
    if "DQN" in name and not RAY.is_at_least("2.60"):
        pytest.skip("stock's DQN cannot explore on a GPU")
    assert_served_as_its_twin(JOBS[name], *in_cluster(run_on_a_gpu, name))


@pytest.mark.exhaustive
def test_every_path_has_a_job():
    assert {name for job in JOBS.values() for name in job.uses.split()} == set(PATHS)


# What a later Ray might change: a job, a function, and a part of its source with its replacement.
RELEASES = {
    "observations": (
        "plain",
        common.AddObservationsFromEpisodesToBatch.__call__,
        ("sa_episode.get_observations(-1)", "sa_episode.get_observations(-1) / 2"),
    ),
    "action_sampling": (
        "plain",
        module_to_env.GetActions._get_actions,
        ("actions = action_dist.sample()", "actions = action_dist.sample(); action_dist.sample()"),
    ),
    "actions": (
        "continuous",
        module_to_env.NormalizeAndClipActions.__call__,
        ("unsquash_action(action_for_env", "unsquash_action(action_for_env / 2"),
    ),
    "mlp_inference": (
        "plain",
        DefaultPPOTorchRLModule._forward,
        ("return output", "return {name: each / 2 for name, each in output.items()}"),
    ),
    "value_pass": (
        "plain",
        DefaultPPOTorchRLModule.compute_values,
        ("return vf_out.squeeze(-1)", "return vf_out.squeeze(-1) - vf_out.mean()"),
    ),
    "minibatches": (
        "plain",
        sample_batch._concat_values,
        ("torch.cat(values,", "torch.cat(values[::-1],"),
    ),
    "ppo_loss": (
        "images",
        PPOTorchLearner.compute_loss_for_module,
        ("1 + config.clip_param", "1 + 2 * config.clip_param"),
    ),
    "mlp_training": (
        "plain",
        Learner.compute_losses,
        ("loss_per_module[module_id] = loss", "loss_per_module[module_id] = loss * 2"),
    ),
    "transitions": (
        "DQN",
        learner.AddColumnsFromEpisodesToTrainBatch.__call__,
        ("[sa_episode.is_terminated]", "[not sa_episode.is_terminated]"),
    ),
}


@contextlib.contextmanager
def rewritten(function, old, new):
    function, made = inspect.unwrap(function), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source
    exec(source[source.index("def ") :].replace(old, new), function.__globals__, made)
    stock, function.__code__ = function.__code__, made[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = stock


def run_on_a_later_ray(path):
    name, function, change = RELEASES[path]
    with rewritten(function, *change):
        return run_with_twin(JOBS[name])


@pytest.mark.exhaustive
@pytest.mark.skipif(not RAY.is_at_least("2.61"), reason="the changes are to the newest source")
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("path", RELEASES)
def test_a_path_steps_aside_on_a_ray_that_gives_another_result(path, in_cluster):
    assert_served_as_its_twin(Job(None, "unbatching", path), *in_cluster(run_on_a_later_ray, path))


def sample_from_nan(name):
    def spoil(algorithm):
        algorithm.train()  # So that the proofs are over.
        next(algorithm.env_runner.module.pi.parameters()).data.fill_(np.nan)

    with pytest.raises((RuntimeError, ValueError)) as error:
        run_job(Job(JOBS[name].config, prepare=spoil))
    return str(error.value)


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("name", ["plain", "continuous"])
def test_logits_that_are_nan_raise_torchs_error(name, in_cluster):
    assert re.search("nan|std >= 0", in_cluster(sample_from_nan, name))
