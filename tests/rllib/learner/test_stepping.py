"""The optimizers' step on one GPU, against stock: its kernels, waits and weights, and NaN."""

import copy
import functools
import logging.handlers
import math
import re

import numpy as np
import pytest
import torch
import tree
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from anyreduce_rllib import configure
from tests.rllib.regression import Regression, batch, spec
from tests.rllib.runs import OLD_RAY, small_ppo, update
from tests.support.machines import Host, placement, weights
from tests.support.processes import run

pytestmark = [pytest.mark.old_releases, pytest.mark.xdist_group("stepping")]  # With no cluster.

COUNTING_GPU = Host(1, distributed=False)  # Always simulated: a real one has no counters.
SKIP = {"torch_skip_nan_gradients": True}
SCHEDULED = {
    "_torch_lr_scheduler_classes": [
        functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    ]
}
SCALED = {"_torch_grad_scaler_class": functools.partial(torch.amp.GradScaler, "cuda")}
PPO_SETTINGS = {
    "default": {},
    "skip": SKIP,
    # Some tensors are over this limit, and some under it.
    **{by: {"grad_clip": 0.05, "grad_clip_by": by} for by in ("value", "norm", "global_norm")},
    "scheduled": SCHEDULED,
    "scaled": SCALED,
}


class OnTheGpu:
    """Asked for a GPU, stock starts a Ray cluster, and older Rays then take the CPU."""

    _device = property(lambda self: torch.device("cuda:0"), lambda self, device: None)


def build(config, learner_class, *, ours):
    config = config.copy()
    if ours:
        configure(config.training(learner_class=learner_class), device="cuda")
    else:
        config.training(learner_class=type("Stock", (OnTheGpu, learner_class), {}))
    torch.manual_seed(0)
    learner = config.learner_class(config=config, module_spec=config.rl_module_spec)
    learner.build()
    assert all(placement(module) == {"GPU 0"} for module in learner.module.values())
    return learner


def waits_and_operators():
    import simgpu

    return np.array([simgpu.counters()[0][name] for name in ("syncs", "ops")])


def numbers_in(results):
    """Apart from times."""
    flat = {"/".join(path): each.peek() for path, each in tree.flatten_with_path(results)}
    is_timed = re.compile("timer|throughput|learner_connector/")
    return {name: float(value) for name, value in flat.items() if not is_timed.search(name)}


def train_ppo(config, episodes, *, ours):
    learner = build(config, PPOTorchLearner, ours=ours)
    learn = learner.update_from_episodes if OLD_RAY else learner.update
    np.random.seed(0)

    def costs_of(minibatches):
        sizes = {"minibatch_size": 32, "num_epochs": 2, "num_total_minibatches": minibatches}
        before = waits_and_operators()
        metrics = learn(episodes=copy.deepcopy(episodes), **sizes)
        return waits_and_operators() - before, metrics

    costs_of(1)
    (few, _), (more, metrics) = costs_of(1), costs_of(5)
    waits, operators = (more - few) / 4
    return {
        "per_minibatch": waits,
        "per_update": few[0] - waits,
        "operators": operators,
        "weights": weights(learner.module["default_policy"]),
        "metrics": numbers_in(metrics),
        "saved_settings": {**learner.get_optimizer().param_groups[0], "params": None},
    }


def compare_ppo():
    config = small_ppo().rl_module(model_config={"fcnet_hiddens": [16, 16]}).debugging(seed=0)
    torch.manual_seed(0)  # On Ray 2.41, the config's seed reaches neither the module nor the env.
    runner = SingleAgentEnvRunner(config=config)
    runner.env.reset(seed=0)
    episodes = runner.sample(num_timesteps=128)
    config.rl_module(rl_module_spec=config.get_multi_rl_module_spec(spaces=runner.get_spaces()))
    return {
        name: [
            train_ppo(config.copy().update_from_dict(settings), episodes, ours=ours)
            for ours in (True, False)
        ]
        for name, settings in PPO_SETTINGS.items()
    }


class TwoOptimizers(Regression):
    """For each module. The first also has a parameter that never gets a gradient."""

    def configure_optimizers_for_module(self, module_id, config=None):
        module = self.module[module_id]
        for name, parameters in {
            "first": [module.unused, *module.layers[0].parameters()],
            "last": list(module.layers[2].parameters()),
        }.items():
            optimizer = torch.optim.AdamW(parameters, lr=0.1)
            self.register_optimizer(
                module_id=module_id, optimizer_name=name, optimizer=optimizer, params=parameters
            )


class Overrides(TwoOptimizers):
    entry = None

    def apply_gradients(self, gradients_dict):
        self.seen = self.config.torch_skip_nan_gradients
        if self.entry is not None:
            gradients_dict[self.module["default_policy"].layers[0].bias][0] = self.entry
        super().apply_gradients(gradients_dict)


class ChoosesItsKernel(Regression):
    def configure_optimizers_for_module(self, module_id, config=None):
        parameters = list(self.module[module_id].parameters())
        optimizer = torch.optim.Adam(parameters, lr=0.1, foreach=False)
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "seen", kernel_of(optimizer)))
        self.register_optimizer(
            module_id=module_id, optimizer_name="first", optimizer=optimizer, params=parameters
        )


def kernel_of(optimizer):
    return [optimizer.param_groups[0][name] for name in ("fused", "foreach")]


class Transposes(TwoOptimizers):
    """Its first weight, and so that weight's gradient, are laid out by columns."""

    def configure_optimizers_for_module(self, module_id, config=None):
        weight = self.module[module_id].layers[0].weight
        weight.data = weight.data.t().contiguous().t()
        super().configure_optimizers_for_module(module_id, config)


class EndsItsUpdatesItself(TwoOptimizers):
    def after_gradient_based_update(self, *, timesteps):
        self.seen = self.metrics.peek(("default_policy", "num_module_steps_trained"))


class Replaces(TwoOptimizers):
    def apply_gradients(self, gradients_dict):
        for parameter, gradient in gradients_dict.items():
            parameter.data -= 0.1 * gradient


def regress(learner_class, entries, *, ours, **settings):
    """An update of two modules for each entry, which Overrides writes into one gradient."""
    # While they log gradients and do not clip them, older Rays hand on an empty dict.
    config = small_ppo().update_from_dict(settings).reporting(log_gradients=False)
    config.add_default_connectors_to_learner_pipeline = False
    modules = MultiRLModuleSpec(rl_module_specs={"default_policy": spec(), "other": spec()})
    config.multi_agent(policies={"default_policy", "other"}).rl_module(rl_module_spec=modules)
    learner = build(config, learner_class, ours=ours)
    if not ours and learner._lr_scheduler_classes:
        # Left to itself, stock makes them anew at every step where a module has two optimizers.
        (scheduler,) = learner._lr_scheduler_classes
        for module_id, names in learner._module_optimizers.items():
            made = {name: [scheduler(learner.get_optimizer(module_id, name))] for name in names}
            learner._lr_schedulers[module_id] = made
    log = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("anyreduce").addHandler(log)
    history = []
    for learner.entry in entries:
        update(learner, batch=batch(0, other=16))
        layers = learner.module["default_policy"].layers
        history.append([weights(part) for part in (layers[0], layers[2], learner.module["other"])])
    optimizer = learner.get_optimizer("default_policy", "first")
    return {
        "history": history,
        "steps": {int(state["step"]) for state in optimizer.state.values()},
        "seen": (getattr(learner, "seen", None), learner.config.torch_skip_nan_gradients),
        "warnings": [record.getMessage() for record in log.buffer],
    }


def try_everything():
    bad, outcomes = [None, math.nan, math.inf, -math.inf, None], {"ppo": compare_ppo()}
    for name, settings in {"plain": {}, "scheduled": SCHEDULED}.items():
        outcomes["zeroed", name] = (
            regress(Overrides, bad, ours=True, **settings),
            regress(Overrides, [None, 0, 0, 0, None], ours=False, **settings),
        )
        outcomes["skipped", name] = (
            regress(Overrides, bad, ours=True, **SKIP, **settings),
            regress(Overrides, [None] * 2, ours=False, **settings),
        )
    for each in (Replaces, ChoosesItsKernel, Transposes, EndsItsUpdatesItself):
        outcomes[each.__name__] = [regress(each, [None] * 2, ours=ours) for ours in (True, False)]
    return outcomes


@pytest.fixture(scope="module")
def outcomes():
    return run(try_everything, host=COUNTING_GPU, env={"RAY_ENABLE_AUTO_CONNECT": 0})


def assert_identical(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


def assert_rounded_alike(ours, stock):
    """For float64. The fused kernel rounds in another order."""
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-14)


@pytest.mark.parametrize("settings", PPO_SETTINGS)
def test_ppo_ends_with_the_weights_and_metrics_of_stock(outcomes, settings):
    ours, stock = outcomes["ppo"][settings]
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=0, atol=1e-7)
    assert ours["metrics"] == pytest.approx(stock["metrics"], rel=1e-6, abs=1e-7, nan_ok=True)
    assert ours["saved_settings"] == stock["saved_settings"]


def test_a_ppo_minibatch_sends_a_fraction_of_stocks_operators(outcomes):
    ours, stock = outcomes["ppo"]["default"]
    # Older Rays also log each minibatch's gradient norm and off-policyness.
    assert 50 < ours["operators"] <= stock["operators"] * (0.65 if OLD_RAY else 0.25)


def test_an_optimizer_keeps_the_kernel_that_it_was_given(outcomes):
    ours, stock = outcomes["ChoosesItsKernel"]
    assert ours["seen"][0] == [None, False]
    assert_identical(ours["history"], stock["history"])


def test_an_override_sees_the_steps_of_its_update_counted(outcomes):
    assert [each["seen"][0] for each in outcomes["EndsItsUpdatesItself"]] == [16, 16]


def test_a_parameter_that_is_not_contiguous_gets_stocks_step(outcomes):
    assert_rounded_alike(*(each["history"] for each in outcomes["Transposes"]))


@pytest.mark.parametrize("settings", ["default", "value", "norm", "global_norm", "skip"])
def test_a_ppo_minibatch_seldom_waits_for_the_gpu(outcomes, settings):
    ours, stock = outcomes["ppo"][settings]
    assert ours["per_minibatch"] <= (7 if OLD_RAY else 1 if settings == "skip" else 0)
    assert ours["per_update"] <= stock["per_update"] + OLD_RAY
    assert stock["per_minibatch"] >= 25 or settings == "skip"  # Newer Rays then check nothing.


@pytest.mark.parametrize("settings", ["plain", "scheduled"])
def test_by_default_nan_and_infinity_count_as_zero(outcomes, settings):
    ours, stock_given_zeros = outcomes["zeroed", settings]
    assert_rounded_alike(ours["history"], stock_given_zeros["history"])
    assert ["1 step of default_policy_first" in each for each in ours["warnings"]] == [True] * 3


@pytest.mark.parametrize("settings", ["plain", "scheduled"])
def test_on_request_only_the_optimizer_with_such_gradients_skips_its_step(outcomes, settings):
    ours, stock_given_none = outcomes["skipped", settings]
    corrupted = [first for first, _, _ in ours["history"]]
    assert_identical(corrupted[1:4], [corrupted[0]] * 3)
    assert corrupted[4].isfinite().all()
    assert not torch.equal(corrupted[4], corrupted[0])
    assert ours["steps"] == {2}
    assert_rounded_alike(ours["history"][1][1:], stock_given_none["history"][1][1:])
    assert ["step of default_policy_first" in each for each in ours["warnings"]] == [True] * 3


@pytest.mark.parametrize("settings", ["plain", "scheduled"])
def test_an_override_runs_and_sees_the_config_as_it_was_set(outcomes, settings):
    assert outcomes["zeroed", settings][0]["seen"] == (False, False)
    assert outcomes["skipped", settings][0]["seen"] == (True, True)


def test_an_override_that_does_not_call_super_is_the_whole_step(outcomes):
    ours, stock = outcomes["Replaces"]
    assert_identical(ours["history"], stock["history"])
    assert ours["steps"] == set()


def test_torch_learner_itself_can_be_the_learner_class():
    config = configure(small_ppo().training(learner_class=TorchLearner))
    assert issubclass(config.learner_class, TorchLearner)
