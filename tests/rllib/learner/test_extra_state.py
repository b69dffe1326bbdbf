"""What a Learner holds beside its weights survives a restart, and never fails a save."""

import collections
import copy
import functools
import logging.handlers
import os
import threading

import numpy as np
import psutil
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner.learner_group import LearnerGroup

from anyreduce_rllib import configure, plan_of, restore
from anyreduce_rllib._learner.modules import name_of
from tests.rllib.algorithms import CONFIGS
from tests.rllib.regression import Regression, Regressor, batch, build
from tests.rllib.runs import look, on_each, running, small_ppo, update
from tests.rllib.twins import inside
from tests.support.clusters import cluster
from tests.support.machines import CPU
from tests.support.processes import run

pytestmark = [pytest.mark.parametrize("host", [CPU], ids=str), pytest.mark.old_releases]


class Counts(ConnectorV2):
    calls = 0

    def __call__(self, *, batch, **kwargs):
        self.calls += 1
        return batch

    def get_state(self, *args, **kwargs):
        return {"calls": self.calls}

    def set_state(self, state):
        self.calls = state["calls"]


class WithDropout(Regressor):
    def setup(self):
        super().setup()
        self.layers.append(torch.nn.Dropout(0.5))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)


def change_by_hand(learner):
    module = learner.module["default_policy"].float()
    module.layers[0].requires_grad_(False)
    module.layers[3].eval().p = 0.25
    module.scratch += 7
    learner._learner_connector.set_state({"Counts": {"calls": 5}})


def by_hand(learner):
    module = learner.module["default_policy"]
    return {
        "tensors": [(each.requires_grad, each.dtype) for each in module.parameters()],
        "dropout": (module.layers[3].training, module.layers[3].p),
        "scratch": module.scratch.item(),
        "connector": learner._learner_connector.get_state()["Counts"],
    }


def lose_a_learner_that_was_changed_by_hand(count):
    config = small_ppo(num_learners=count).training(learner_class=Regression)
    config.training(learner_connector=lambda *_, **__: Counts())
    learners = build(configure(config, max_restarts=1), WithDropout)
    as_built = on_each(learners, by_hand)
    learners.foreach_learner(change_by_hand)
    update(learners, batch=batch(0))
    before = on_each(learners, by_hand)
    psutil.Process(on_each(learners, lambda _: os.getpid())[0]).kill()
    after = on_each(learners, by_hand)
    update(learners, batch=batch(1))
    learners.shutdown()
    return as_built, before, after


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_replacement_gets_what_was_changed_by_hand(count, in_cluster):
    as_built, before, after = in_cluster(lose_a_learner_that_was_changed_by_hand, count)
    assert all(before[0][part] != as_built[0][part] for part in before[0])
    assert after == before


class Doubling:
    """A grad scaler with the four methods that RLlib asks for."""

    def __init__(self):
        self.factor = 1.0

    def scale(self, loss):
        return loss * self.factor

    def get_scale(self):
        return self.factor

    def step(self, optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad /= self.factor
        optimizer.step()

    def update(self):
        self.factor *= 2


class Locking(Doubling):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Halving:
    """A scheduler with no state_dict()."""

    def __init__(self, optimizer):
        self.group = optimizer.param_groups[0]

    def step(self):
        self.group["lr"] /= 2


class CannotSay(Counts):
    def get_state(self, *args, **kwargs):
        raise NotImplementedError


def save_and_resume(scaler):
    config = small_ppo().training(lr=0.08, learner_connector=lambda *_, **__: CannotSay())
    config.experimental(_torch_grad_scaler_class=scaler, _torch_lr_scheduler_classes=[Halving])
    log = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("anyreduce").addHandler(log)

    def scale_and_rate(algorithm):
        learner = algorithm.learner_group._learner
        rate = learner.get_optimizer().param_groups[0]["lr"]
        return learner._grad_scalers["default_policy"].get_scale(), rate

    with running(configure(config).build_algo()) as algorithm:
        algorithm.train()
        saved, path = scale_and_rate(algorithm), algorithm.save_to_path()
    logging.getLogger("anyreduce").removeHandler(log)
    with running(Algorithm.from_checkpoint(path)) as resumed:
        found = scale_and_rate(resumed)
        resumed.train()
        later = scale_and_rate(resumed)
    return saved, found, later, " ".join(each.getMessage() for each in log.buffer)


def test_a_scaler_needs_only_rllibs_four_methods(in_cluster):
    saved, found, later, _ = in_cluster(save_and_resume, Doubling)
    assert found == saved
    assert saved[0] > 1
    assert later[1] == saved[1] / 2 == 0.02


def test_state_that_cannot_be_saved_is_left_out_with_a_warning(in_cluster):
    _, found, _, said = in_cluster(save_and_resume, Locking)
    assert found[0] == 1
    assert "The state of a grad scaler cannot be saved" in said


def save_in_both_formats():
    steps = functools.partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 99])
    config = CONFIGS["DQN"]().experimental(_torch_lr_scheduler_classes=[steps])
    with running(
        configure(config.training(store_buffer_in_checkpoints=True)).build_algo()
    ) as algorithm:
        for use_msgpack in (True, False):  # Stock would prefer the earlier files.
            algorithm.train()
            saved = on_each(algorithm.learner_group, inside), len(algorithm.local_replay_buffer)
            path = algorithm.save_to_path("saved", use_msgpack=use_msgpack)
            with running(restore(path)) as resumed:
                found = on_each(resumed.learner_group, inside), len(resumed.local_replay_buffer)
                np.testing.assert_equal(found, saved)
        return resumed.iteration


def save_in_a_cluster():
    with cluster():
        return save_in_both_formats()


@pytest.mark.exhaustive
def test_msgpack_takes_our_state(host):
    """In a process of its own: stock patches msgpack for good, which Ray also sends arrays with."""
    assert run(save_in_a_cluster, host=host) == 2


def roll_back_to_before_training():
    config = small_ppo().training(kl_target=9, entropy_coeff=[[0, 0.5], [256, 0]])
    with running(configure(config).build_algo()) as algorithm:
        learner, state = algorithm.learner_group._learner, algorithm.get_state()

        def coefficients():
            entropy = learner.entropy_coeff_schedulers_per_module["default_policy"]
            return copy.deepcopy(look(learner)["adapted"]), float(entropy.get_current_value())

        at_first = coefficients()
        algorithm.train()
        trained = coefficients()
        algorithm.set_state(state)
        return at_first, trained, coefficients()


def test_a_rollback_also_resets_what_the_state_does_not_yet_have(in_cluster):
    at_first, trained, rolled_back = in_cluster(roll_back_to_before_training)
    assert rolled_back == at_first
    assert all(one != other for one, other in zip(trained, at_first, strict=True))


class CopiesPpo(Regression):
    def build(self):
        super().build()
        self.curr_kl_coeffs_per_module = collections.defaultdict(lambda: torch.tensor(0.2))


def carry_a_copied_coefficient():
    config = configure(small_ppo(), "cpu")
    config._learner_class = CopiesPpo
    first = build(config)
    second = type(first)(config=first.config, module_spec=first._module_spec)
    first._learner.curr_kl_coeffs_per_module["default_policy"].fill_(0.75)
    second.set_state(first.get_state())
    return second._learner.curr_kl_coeffs_per_module["default_policy"].item()


@pytest.mark.exhaustive
def test_a_learner_that_copies_ppos_coefficient_has_it_saved(host):
    assert run(carry_a_copied_coefficient, host=host) == 0.75


class RecordsItsSaves(LearnerGroup):
    def save_to_path(self, path):
        self.last_saved = path
        return super().save_to_path(path)

    def restore_from_path(self, path, component):
        super().restore_from_path(path, component=component)


def save_a_users_learner_group(path):
    built = build(configure(small_ppo().training(learner_class=Regression), "cpu"))
    learners = RecordsItsSaves(config=built.config, module_spec=built._module_spec)
    learners.save_to_path(path)
    saved = copy.deepcopy(learners.get_weights())
    learners.set_weights(built.get_weights())
    learners.restore_from_path(path, None)
    return learners.last_saved, plan_of(learners).backend, (learners.get_weights(), saved)


@pytest.mark.exhaustive
def test_a_users_learner_group_gets_the_arguments_that_it_was_called_with(host, tmp_path):
    path, backend, weights = run(save_a_users_learner_group, str(tmp_path / "saved"), host=host)
    assert (path, backend) == (str(tmp_path / "saved"), "none")
    np.testing.assert_equal(*weights)


def name_a_shared_optimizer():
    learner = build(configure(small_ppo().training(learner_class=Regression), "cpu"))._learner
    optimizer = learner.get_optimizer()
    parameters = list(learner.module["default_policy"].parameters())
    learner.register_optimizer(module_id="another", optimizer=optimizer, params=parameters)
    return name_of(learner, optimizer)


@pytest.mark.exhaustive
def test_an_optimizer_of_several_modules_has_one_name_in_whatever_order_they_came(host):
    assert run(name_a_shared_optimizer, host=host) == "another_default_optimizer"
