"""Whole train() runs on 0, 1 and 2 learners agree, also after a save, a rollback and a restart."""

import dataclasses
import functools
import random
import runpy
from unittest import mock

import numpy as np
import pytest
import torch
from ray.rllib.algorithms import dqn, ppo, sac
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

from tests.rllib.algorithms import SMALL
from tests.rllib.twins import Game, Walk, assert_agree, seeded, whole_run
from tests.support.machines import CPU, ONE_GPU

STEPS = 24  # In each iteration.
WARM_UP = functools.partial(torch.optim.lr_scheduler.LinearLR, start_factor=0.5, total_iters=20)
CHOICES = {
    "agents": ["one", "at once", "in turns"],
    "longest": [6, 6, 90],
    "runners": [0, 0, 2],
    "filter": [True, True, False],
    "frozen": ["nothing", "layer", "policy"],
    "learner": ["stock", "clips", "wraps", "scheduled"],
}


@dataclasses.dataclass
class Draw:
    algorithm: str
    agents: str
    longest: int
    runners: int
    filter: bool
    frozen: str
    learner: str

    @classmethod
    def of(cls, seed):
        choose = random.Random(seed).choice
        draw = cls(["PPO", "DQN", "SAC"][seed % 3], *map(choose, CHOICES.values()))
        if draw.agents == "one" and draw.frozen == "policy":
            draw.frozen = "layer"
        return draw

    def __str__(self):
        return ",".join(f"{name}={value}" for name, value in vars(self).items())[10:]

    def stock_is_right(self):
        """Stock mixes up multi-agent priorities, the filters of remote runners, and SAC's rates."""
        replays_agents = self.algorithm != "PPO" and self.agents != "one"
        schedules_sac = (self.algorithm, self.learner) == ("SAC", "scheduled")
        return not (replays_agents or schedules_sac or (self.runners and self.filter))


class Stateless(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return batch


def customized(learner_class, kind):
    class Clips(learner_class):
        def compute_gradients(self, *args, **kwargs):
            gradients = super().compute_gradients(*args, **kwargs)
            torch.nn.utils.clip_grad_norm_(list(gradients), 0.5)
            return gradients

    class Wraps(learner_class):
        def _update(self, *args, **kwargs):
            with torch.autocast("cpu", enabled=False):
                return super()._update(*args, **kwargs)

    return {"clips": Clips, "wraps": Wraps}.get(kind, learner_class)


def config_of(draw, **options):
    is_multi_agent = draw.agents != "one"
    if draw.algorithm == "PPO":
        config = ppo.PPOConfig().training(
            train_batch_size=STEPS, minibatch_size=STEPS // 2, lr=0.01
        )
    else:
        config = dqn.DQNConfig().training(lr=0.01, epsilon=[[0, 1.0], [4 * STEPS, 0.1]])
        if draw.algorithm == "SAC":
            config = sac.SACConfig().training(actor_lr=0.01, critic_lr=0.01, alpha_lr=0.01)
            config._train_batch_size_per_learner = None
        kind = f"{'MultiAgent' * is_multi_agent}PrioritizedEpisodeReplayBuffer"
        config.replay_buffer_config = {"type": kind, "capacity": 256, "alpha": 0.6, "beta": 0.4}
        config.training(train_batch_size=8, num_steps_sampled_before_learning_starts=STEPS // 2)
        config.training(store_buffer_in_checkpoints=True, target_network_update_freq=30, tau=0.5)
        config.env_runners(rollout_fragment_length=STEPS // 2 // (draw.runners or 1))
        config.reporting(min_sample_timesteps_per_iteration=STEPS)
    rules = {"longest": draw.longest, "in_turns": draw.agents == "in turns"}
    rules["continuous"] = draw.algorithm == "SAC"
    config.environment(Game if is_multi_agent else Walk, env_config=rules)
    if is_multi_agent:
        config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    config.env_runners(num_env_runners=draw.runners).rl_module(model_config=SMALL)
    if draw.filter:
        config.env_runners(
            env_to_module_connector=lambda *_, **__: [
                Stateless(),
                MeanStdFilter(multi_agent=is_multi_agent),
            ]
        )
    if draw.learner == "scheduled":
        config.experimental(_torch_lr_scheduler_classes=[WARM_UP])
    config.training(learner_class=customized(config.learner_class, draw.learner))
    return seeded(config, **options)


def freeze(what, learner):
    if what == "policy":
        learner.config.multi_agent(policies_to_train=["a"])
    elif what == "layer":
        for module in learner.module.values():
            next(module.parameters()).requires_grad_(False)


def run_twins(config, frozen, stock_is_right, counts=(0, 1, 2)):
    run = functools.partial(whole_run, config, freeze=functools.partial(freeze, frozen))
    runs = {f"{learners} learners": run(learners) for learners in counts}
    return runs | ({"stock": run(0, stock=True)} if stock_is_right else {})


def run_draw(draw, counts=(0, 1, 2)):
    return run_twins(config_of(draw), draw.frozen, draw.stock_is_right(), counts)


def assert_twins_agree(runs, frozen):
    twin = runs["0 learners"]
    for name, stages in runs.items():
        assert_agree(stages, twin, name)
    for module_id, before in twin["first"]["weights"].items():
        after = twin["next"]["weights"][module_id]
        own = [name for name in before if "target" not in name and "clip" not in name]
        moved = [not np.array_equal(before[name], after[name]) for name in own]
        if (frozen, module_id) == ("policy", "b"):
            assert not any(moved)
        else:
            assert any(moved)
            assert moved[0] == (frozen != "layer")


QUICK = pytest.mark.quick
DRAWS = [
    pytest.param(Draw("PPO", "in turns", 90, 0, True, "layer", "clips"), CPU, marks=QUICK),
    pytest.param(Draw("DQN", "one", 6, 0, True, "nothing", "wraps"), CPU, marks=QUICK),
    pytest.param(Draw("SAC", "at once", 6, 0, False, "policy", "scheduled"), CPU, marks=QUICK),
    *(
        pytest.param(Draw.of(seed), ONE_GPU if seed % 2 else CPU, marks=pytest.mark.exhaustive)
        for seed in range(12)
    ),
]


@pytest.mark.parametrize(("draw", "host"), DRAWS, ids=str)
def test_twins_agree(draw, in_cluster):
    assert_twins_agree(in_cluster(run_draw, draw), draw.frozen)


def run_with_minibatches(draw):
    return run_twins(config_of(draw, keeps_minibatches=True), draw.frozen, True, counts=[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize(
    "draw",
    [
        Draw("PPO", "one", 6, 0, True, "layer", "scheduled"),
        Draw("PPO", "in turns", 6, 0, False, "policy", "stock"),
    ],
    ids=str,
)
def test_twins_with_stocks_own_loss_and_minibatches_agree(draw, in_cluster):
    """The other draws replace both, and so go without the fast paths for them."""
    assert_twins_agree(in_cluster(run_with_minibatches, draw), draw.frozen)


def run_example(line):
    """Take the config that the script would have given to Tune, and make its batch small."""
    name, *arguments = line.split()
    with (
        mock.patch("ray.rllib.examples.utils.run_rllib_example_script_experiment") as experiment,
        mock.patch("sys.argv", [name, *arguments]),
    ):
        runpy.run_module(f"ray.rllib.examples.{name}", run_name="__main__")
    config = experiment.call_args.args[0].env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    config._train_batch_size_per_learner = None
    config.training(train_batch_size=4 * STEPS, minibatch_size=STEPS)
    # Stock's runners keep the first weights of a recurrent critic.
    return run_twins(seeded(config), "nothing", stock_is_right=not config.model_config["use_lstm"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize(
    "line",
    [
        "connectors.mean_std_filtering",
        "connectors.prev_actions_prev_rewards",
        "connectors.flatten_observations_dict_space",
        "learners.ppo_with_custom_loss_fn",
        "learners.separate_vf_lr_and_optimizer",
    ],
)
def test_twins_of_rllibs_own_examples_agree(line, in_cluster):
    assert_twins_agree(in_cluster(run_example, line), "nothing")
