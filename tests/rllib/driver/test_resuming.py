"""A resumed run goes on as the uninterrupted one would have, or with the changes asked for."""

import copy
import functools
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.core.learner.learner import Learner
from ray.rllib.policy.sample_batch import MultiAgentBatch
from torch.optim import lr_scheduler

import anyreduce
from anyreduce_rllib import configure, plan_of, restore
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import OLD_RAY, look, running, small_ppo
from tests.support.machines import ONE_GPU
from tests.support.processes import caught, wait_until

pytestmark = pytest.mark.parametrize("host", [ONE_GPU], ids=str)

FALLING = [[0, 1e-2], [1000, 1e-4]]
COSINE = {
    "_torch_lr_scheduler_classes": [functools.partial(lr_scheduler.CosineAnnealingLR, T_max=6)]
}
SCALER = functools.partial(torch.amp.GradScaler, "cuda", init_scale=4, growth_interval=2)
# Each has something in it that depends on how far the run has come.
CASES = {
    "PPO": ("PPO", {"lr": FALLING, "entropy_coeff": [[0, 0.5], [1000, 0]], "kl_target": 9}),
    "PPO-scheduler": ("PPO", COSINE),
    "PPO-scaler": ("PPO", {"_torch_grad_scaler_class": SCALER}),
    "PPO-LSTM": ("PPO-LSTM", {}),
    "APPO": ("APPO", {"use_kl_loss": True, "target_network_update_freq": 1.5}),
    "IMPALA": ("IMPALA", {"lr": FALLING}),
    "DQN": ("DQN", {"target_network_update_freq": 250, "tau": 0.5, **COSINE}),
    "SAC": ("SAC", {"target_network_update_freq": 250, "tau": 0.5}),
    **{name: (name, {}) for name in ("BC", "MARWIL", "CQL", "DreamerV3")},
}


def learner_of(algorithm):
    return algorithm.learner_group._learner


def a_batch(config):
    """The first minibatch that an Algorithm of its own trains on."""
    with running(config.build_algo()) as algorithm:
        learner, seen = learner_of(algorithm), []
        stock = learner._update
        learner._update = lambda batch: seen.append(copy.deepcopy(batch)) or stock(batch)
        wait_until(lambda: algorithm.train() and seen)
        learner.shutdown() if hasattr(learner, "shutdown") else None
        return seen[0]


def update_on(algorithm, batch, numbers):
    """On this thread, also for APPO. Each update stands for 100 steps."""
    learner = learner_of(algorithm)
    learner.module["default_policy"].is_stateful()  # DreamerV3's first answer draws random numbers.
    for number in numbers:
        torch.manual_seed(number)
        steps = {f"num_env_steps_{verb}_lifetime": 100 * number for verb in ("sampled", "trained")}
        method = Learner.update_from_batch if OLD_RAY else Learner.update
        method(learner, batch=MultiAgentBatch(copy.deepcopy(batch), 32), timesteps=steps)
    state = learner.get_state()
    return {
        "module": state["rl_module"]["default_policy"],
        "optimizers": {name: each["state"] for name, each in state["optimizer"].items()},
        "adapted": look(learner)["adapted"],
        "scales": [each.get_scale() for each in (learner._grad_scalers or {}).values()],
    }


def interrupt(case):
    name, settings = CASES[case]
    config = configure(CONFIGS[name]().update_from_dict(settings), device="cuda")
    config.learners(num_learners=0)
    batch = a_batch(config.copy())
    with running(config.build_algo()) as algorithm:
        saved = copy.deepcopy(update_on(algorithm, batch, [1, 2, 3]))
        path = algorithm.save_to_path(os.path.abspath(case))
        straight = update_on(algorithm, batch, [4, 5])
    with running(restore(path)) as resumed:
        return saved, straight, update_on(resumed, batch, [4, 5])


def interrupt_each(cases):
    return {case: interrupt(case) for case in cases}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param("PPO DQN", marks=pytest.mark.old_releases),
        "APPO SAC",
        pytest.param(
            "PPO-scheduler PPO-scaler PPO-LSTM IMPALA DreamerV3", marks=pytest.mark.exhaustive
        ),
        pytest.param("BC MARWIL CQL", marks=pytest.mark.exhaustive),
    ],
)
def test_updates_after_a_restore_are_those_without_one(cases, in_cluster):
    for case, (saved, straight, resumed) in in_cluster(interrupt_each, cases.split()).items():
        np.testing.assert_equal(resumed, straight, err_msg=case)
        with pytest.raises(AssertionError):
            np.testing.assert_equal(saved["module"], straight["module"])


class TakesDecayFromTheConfig(small_ppo().get_default_learner_class()):
    def configure_optimizers_for_module(self, module_id, config=None):
        parameters = list(self.module[module_id].parameters())
        decay = config.learner_config_dict["decay"]
        optimizer = torch.optim.RMSprop(parameters, lr=config.lr, weight_decay=decay)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)


def group_of(algorithm):
    return learner_of(algorithm).get_optimizer().param_groups[0]


def as_stock_saved_it(path):
    file = Path(path, "learner_group", "learner", "state.pkl")
    state = pickle.loads(file.read_bytes())
    del state["anyreduce"]
    file.write_bytes(pickle.dumps(state))


def rates_after_restoring(path, **overrides):
    """The optimizer's settings at once, and its rate after one more update."""
    with running(restore(path, overrides=overrides or None)) as algorithm:
        at_once = dict(group_of(algorithm), params=None)
        states = learner_of(algorithm).get_optimizer().state.values()
        assert {state["step"].device.type for state in states} == {"cpu"}
        algorithm.train()
        return at_once, float(group_of(algorithm)["lr"])


def train_and_save(config, iterations=2, then=lambda algorithm: None):
    with running(configure(config, device="cuda").build_algo()) as algorithm:
        for _ in range(iterations):
            algorithm.train()
        then(algorithm)
        return algorithm.save_to_path(os.path.abspath("saved"))


def change_the_learning_rate():
    def rates(path, **overrides):
        at_once, later = rates_after_restoring(path, **overrides)
        return float(at_once["lr"]), later

    def halving(gamma):
        return [functools.partial(lr_scheduler.ExponentialLR, gamma=gamma)]

    path = train_and_save(small_ppo().training(lr=1e-3))
    for _ in ("ours", "stock's"):
        assert rates(path, lr=5e-4) == (5e-4, 5e-4)
        falling = rates(path, lr=[[0, 1e-3], [512, 0.0]])  # It has sampled 256 steps.
        assert falling == pytest.approx((5e-4, 2.5e-4))
        as_stock_saved_it(path) if _ == "ours" else None

    path = train_and_save(
        small_ppo().training(lr=0.8).experimental(_torch_lr_scheduler_classes=halving(0.5))
    )
    assert rates(path, _torch_lr_scheduler_classes=halving(0.25)) == (0.05, 0.0125)
    for _ in ("ours", "stock's"):
        assert rates(path) == rates(path, num_epochs=1) == (0.2, 0.1)
        assert rates(path, lr=0.4) == (0.1, 0.05)
        as_stock_saved_it(path) if _ == "ours" else None

    config = small_ppo().training(
        learner_class=TakesDecayFromTheConfig, learner_config_dict={"decay": 0.1}
    )
    path = train_and_save(config, then=lambda algorithm: group_of(algorithm).update(lr=0.007))
    at_once, _ = rates_after_restoring(path, learner_config_dict={"decay": 0.2})
    return at_once["lr"], at_once["weight_decay"]


def test_overrides_reach_the_optimizer_and_leave_the_rest(in_cluster):
    assert in_cluster(change_the_learning_rate) == (0.007, 0.2)


def restore_with_each_option():
    options = {"device": "cpu", "backend": "gloo", "reduction": "cpu", "timeout": 77.0}
    with running(configure(small_ppo(), **options, max_restarts=2).build_algo()) as algorithm:
        algorithm.train()
        path, seconds = algorithm.save_to_path(os.path.abspath("saved")), algorithm._time_total
    with running(restore(path, device=None, backend=None, reduction=None)) as kept:
        assert kept.config.learner_config_dict == algorithm.config.learner_config_dict
        assert plan_of(kept).ranks[0].device == "cpu"
    with running(restore(path, overrides={"policies_to_train": []})) as frozen:
        assert not learner_of(frozen).should_module_be_updated("default_policy")
        assert frozen._time_total == seconds
    return [caught(restore, path, overrides=each) for each in ({"num_epoch": 1}, "lr=1")]


def test_none_keeps_the_checkpoints_options_and_bad_overrides_are_named(in_cluster):
    mistyped, no_dict = in_cluster(restore_with_each_option)
    with pytest.raises(anyreduce.OptionError, match=r"'num_epoch' is no .* mean 'num_epochs'"):
        raise mistyped
    with pytest.raises(anyreduce.OptionError, match="must be a dict"):
        raise no_dict
