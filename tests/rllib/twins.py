"""Whole runs that must agree, whatever the number of learners.

Sampling and replay are seeded, so runs whose weights agree sample the same episodes. Stock differs
by design in three ways with the number of learners, which `alike()` takes out:

- PPO standardizes the advantages of each learner's share. Here they are the value targets.
- Each learner draws its own minibatches. Here its whole share is one.
- Each learner draws its own noise for SAC's actions. Here the noise is constant.
"""

import copy
import functools
import os
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
import torch
import tree
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.filter import RunningStat

from anyreduce_rllib import configure, restore
from tests.rllib.runs import ADAPTED, OLD_RAY, on_each, running

SAMPLED = "num_env_steps_sampled_lifetime"


class Walk(gym.Env):
    """Its observations are far from zero, and its episodes last up to `longest` steps."""

    observation_space = gym.spaces.Box(-99, 99, (3,))

    def __init__(self, config):
        self.longest = config["longest"]
        is_continuous = config.get("continuous")
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_continuous else gym.spaces.Discrete(2)

    def observe(self):
        return np.random.normal(2, 1, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.left = np.random.randint(self.longest // 2, self.longest + 1)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), float(np.sum(action) + np.random.rand()), not self.left, False, {}


class Game(MultiAgentEnv):
    """Two agents on a Walk, who act at once or in turns. The end pays both."""

    def __init__(self, config):
        super().__init__()
        self.walk, self.in_turns = Walk(config), config["in_turns"]
        self.agents = self.possible_agents = list(config.get("agents", ["a", "b"]))
        self.observation_spaces = dict.fromkeys(self.agents, self.walk.observation_space)
        self.action_spaces = dict.fromkeys(self.agents, self.walk.action_space)

    def observe(self):
        is_turn = self.in_turns and self.walk.left
        agents = [self.agents[self.walk.left % 2]] if is_turn else self.agents
        return {agent: self.walk.observe() for agent in agents}

    def reset(self, *, seed=None, options=None):
        self.walk.reset()
        return self.observe(), {}

    def step(self, actions):
        _, reward, ended, _, _ = self.walk.step(sum(actions.values()))
        rewards = dict(zip(self.agents, (5, -5), strict=True)) if ended else {}
        rewards = rewards or dict.fromkeys(actions, reward)
        return self.observe(), rewards, {"__all__": ended}, {"__all__": False}, {}


class Seeded:
    """Samples by its count of steps, which a restore must therefore bring back."""

    def sample(self, **options):
        self._seed = int(self.get_state(components=[])[SAMPLED]) + 1000 * (self.worker_index or 0)
        np.random.seed(self._seed)
        torch.manual_seed(self._seed)
        return super().sample(**options)


class SeededSingle(Seeded, SingleAgentEnvRunner):
    pass


class SeededMulti(Seeded, MultiAgentEnvRunner):
    pass


def constant(normal, sample_shape=()):
    return normal.loc + 0.3 * normal.scale


def sensitive(learner_class):
    class Sensitive(learner_class):
        def register_optimizer(self, *, optimizer, **options):
            for group in optimizer.param_groups:
                group["eps"] = 0.1  # A smaller one would hide a gradient's size, and show rounding.
            super().register_optimizer(optimizer=optimizer, **options)

    return Sensitive


def alike(learner_class):
    class Alike(sensitive(learner_class)):
        def compute_loss_for_module(self, *, batch, **options):
            if "value_targets" in batch:
                batch["advantages"] = batch["value_targets"]
            return super().compute_loss_for_module(batch=batch, **options)

    def update(self, *args, **options):
        options |= {"minibatch_size": None, "num_epochs": 1, "num_total_minibatches": 0}
        with mock.patch.multiple(torch.distributions.Normal, sample=constant, rsample=constant):
            return getattr(learner_class, name)(self, *args, **options)

    setattr(Alike, name := "update_from_episodes" if OLD_RAY else "update", update)
    return Alike


def seeded(config, *, keeps_minibatches=False):
    """Make `config` one whose runs can be compared. It must set the whole train_batch_size.

    With `keeps_minibatches`, only runs on the same number of learners can.
    """
    config.training(learner_class=(sensitive if keeps_minibatches else alike)(config.learner_class))
    config.env_runners(env_runner_cls=SeededMulti if config.is_multi_agent else SeededSingle)
    config.reporting(min_time_s_per_iteration=0)
    return config.debugging(seed=0)


def filters_of(runner):
    state = runner.get_state()["env_to_module_connector"].get("MeanStdFilter", {})
    stats = {str(agent): each["running_stats"] for agent, each in state.items()}
    return {
        agent: [(each.n, each.mean, each.std) for each in map(RunningStat.from_state, leaves)]
        for agent, leaves in stats.items()
    }


def weights_of_runner(runner):
    state = runner.module.get_state()
    return state if runner.config.is_multi_agent else {"default_policy": state}


def inside(learner):
    optimizers = learner._named_optimizers
    adapted = {name: getattr(learner, name) for name in ADAPTED if hasattr(learner, name)}
    return {
        "weights": learner.module.get_state(),
        "rates": {name: float(each.param_groups[0]["lr"]) for name, each in optimizers.items()},
        "moments": {
            name: each["state"]["state"] for name, each in learner.get_state()["optimizer"].items()
        },
        "adapted": {
            name: {module_id: values[module_id].tolist() for module_id in learner.module.keys()}  # noqa: SIM118
            for name, values in adapted.items()
        },
    }


def priorities_of(buffer):
    trees = getattr(buffer, "_module_to_sum_segment", None)
    trees = trees or ({"only": buffer._sum_segment} if hasattr(buffer, "_sum_segment") else {})
    return {name: np.array(each.value) for name, each in trees.items()}


def observe(algorithm):
    """All that twins agree on. It checks that every copy is like the first."""
    learner, *others = on_each(algorithm.learner_group, inside)
    for other in others:
        np.testing.assert_equal(other, learner)
    runners = algorithm.env_runner_group
    for weights in runners.foreach_env_runner(weights_of_runner):
        for module_id, own in weights.items():
            np.testing.assert_equal(
                own, {name: learner["weights"][module_id][name] for name in own}
            )
    filters, *of_others = runners.foreach_env_runner(filters_of)
    for other in of_others:
        np.testing.assert_equal(other, filters)
    peek = functools.partial(algorithm.metrics.peek, default=0)
    return learner | {
        "filters": filters,
        "priorities": priorities_of(algorithm.local_replay_buffer),
        "counters": {
            "iteration": algorithm.iteration,
            "sampled": peek(("env_runners", SAMPLED)),
            "trained": peek(("learners", "__all_modules__", "num_module_steps_trained_lifetime")),
        },
    }


def train(algorithm, new_episodes=True):
    """Episodes under way are not saved, and so are given up wherever a twin may have resumed."""
    if new_episodes:
        algorithm.env_runner_group.foreach_env_runner(
            lambda runner: setattr(runner, "_needs_initial_reset", True)
        )
    if algorithm.local_replay_buffer is not None:
        algorithm.local_replay_buffer.rng = np.random.default_rng(algorithm.iteration)
    algorithm.train()
    return observe(algorithm)


def start_alike(learner):
    """A seed is not enough: RLlib builds modules in the order of a set."""
    generator = torch.Generator().manual_seed(0)
    for module_id in sorted(learner.module.keys()):
        for each in learner.module[module_id].parameters():
            each.data.copy_(torch.randn(each.shape, generator=generator) / 5)


def whole_run(config, learners, freeze, *, stock=False):
    """Return what is observed at each stage. `freeze` is called on each learner, in mid-run."""
    config = config.copy().learners(num_learners=learners)
    config = config if stock else configure(config, device="auto", timeout=60, max_restarts=1)
    with running(config.build_algo()) as algorithm:
        (group := algorithm.learner_group).foreach_learner(start_alike)
        algorithm.env_runner_group.sync_weights(None, group, inference_only=True)
        stages = {"first": train(algorithm)}
        group.foreach_learner(freeze)
        stages["saved"] = train(algorithm, new_episodes=False)
        state, path = algorithm.get_state(), algorithm.save_to_path(os.path.abspath("saved"))
        stages["next"] = train(algorithm)
        if stock:
            return stages
        train(algorithm, new_episodes=False)
        algorithm.restore_from_path(path)
        stages["saved, after restore_from_path()"] = observe(algorithm)
        stages["next, after restore_from_path()"] = train(algorithm)
        algorithm.set_state(state)
        stages["saved, after set_state()"] = observe(algorithm)
        if learners:
            psutil.Process(on_each(group, lambda _: os.getpid())[0]).kill()
        stages["saved, after a restart"] = observe(algorithm)
        stages["next, after a restart"] = train(algorithm)
    with running(restore(path, num_learners=0)) as resumed:
        stages["saved, after restore()"] = observe(resumed)
        stages["next, after restore()"] = train(resumed)
    return copy.deepcopy(stages)


def assert_agree(stages, twin, name):
    """Each stage must be like the one of `twin` that its name starts with."""
    for stage, found in stages.items():
        expected = dict(tree.flatten_with_path(twin[stage.partition(",")[0]]))
        found = dict(tree.flatten_with_path(found))
        assert found.keys() == expected.keys(), f"{name}, {stage}"
        for path, value in found.items():
            where = f"{name}, {stage}: {path}"
            np.testing.assert_allclose(value, expected[path], rtol=1e-3, atol=1e-5, err_msg=where)
