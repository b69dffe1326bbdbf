"""How the fast paths are switched off, what the results say of them, and what they leave behind."""

import pytest
from ray import cloudpickle

from anyreduce import OptionError
from anyreduce_rllib import configure, restore
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import running, small_ppo
from tests.support.machines import CPU
from tests.support.processes import wait_until

pytestmark = pytest.mark.exhaustive


def stored(config):
    return config.learner_config_dict["anyreduce"].get("fast_paths", "nothing")


@pytest.mark.parametrize(("text", "expected"), [("0", False), ('"Off" ', False), ("1", "nothing")])
def test_a_variable_switches_them_off(monkeypatch, text, expected):
    monkeypatch.setenv("ANYREDUCE_FAST_PATHS", text)
    assert stored(configure(small_ppo())) == expected


def test_a_value_that_is_neither_on_nor_off_is_refused(monkeypatch):
    with pytest.raises(OptionError, match="fast_paths='False' cannot be used"):
        configure(small_ppo(), fast_paths="False")
    monkeypatch.setenv("ANYREDUCE_FAST_PATHS", "some")
    with pytest.raises(OptionError, match="ANYREDUCE_FAST_PATHS=some is unknown"):
        configure(small_ppo())


def in_use(algorithm):
    return {name for name, is_on in algorithm.train()["anyreduce"]["fast_paths"].items() if is_on}


def after_restores():
    with running(configure(small_ppo(), fast_paths=False).build_algo()) as algorithm:
        found, path = [in_use(algorithm)], algorithm.save_to_path("saved")
    for options in ({}, {"fast_paths": True}):
        with running(restore(path, **options)) as algorithm:
            found.append(in_use(algorithm))
    return found


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_checkpoint_keeps_the_choice_and_restore_can_change_it(in_cluster):
    off, kept, changed = in_cluster(after_restores)
    assert off == kept == set()
    assert {"observations", "mlp_training"} <= changed


def train_until_the_runner_answers():
    config = configure(CONFIGS["APPO"]().env_runners(num_env_runners=1))
    with running(config.build_algo()) as algorithm:
        wait_until(lambda: {"action_sampling", "fused_adam"} <= in_use(algorithm))
        return algorithm.train()["env_runner_group"].get("num_env_runners_dropped_lifetime", 0)


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_a_runner_that_is_always_busy_is_reported_and_does_not_count_as_dropped(in_cluster):
    assert in_cluster(train_until_the_runner_answers) == 0


def stored_parts():
    with running(configure(small_ppo()).build_algo()) as algorithm:
        assert in_use(algorithm)
        runner, learner = algorithm.env_runner, algorithm.learner_group._learner
        parts = runner.module, runner.metrics, learner.module, learner.metrics
        wholes = runner._env_to_module, runner._module_to_env, learner
        return cloudpickle.dumps(parts), cloudpickle.dumps(wholes)


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_pickles_hold_nothing_of_them(in_cluster):
    parts, wholes = in_cluster(stored_parts)
    assert b"anyreduce" not in parts
    assert b"anyreduce_rllib._fast" not in wholes
