"""State that is set reaches every copy, and the runners' filters hold what was observed."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.multi_agent.utils.self_play_callback import SelfPlayCallback

from anyreduce_rllib import configure, restore
from anyreduce_rllib._compat import MAY_LACK_A_LOCAL_RUNNER
from anyreduce_rllib._driver.runners import merge_states
from tests.rllib.algorithms import CONFIGS, with_two_agents
from tests.rllib.runs import on_each, running, small_ppo
from tests.rllib.test_algorithms import train_until_it_moves
from tests.rllib.test_twins import Stateless
from tests.rllib.twins import Game, Walk, filters_of, weights_of_runner
from tests.support.machines import CPU

on_cpus = pytest.mark.parametrize("host", [CPU], ids=str)


def from_each_runner(algorithm, function):
    groups = [algorithm.env_runner_group, algorithm.eval_env_runner_group]
    return [each for group in groups if group for each in group.foreach_env_runner(function)]


def assert_everywhere(algorithm, expected):
    of_learners = on_each(algorithm.learner_group, lambda learner: learner.module.get_state())
    for weights in of_learners + from_each_runner(algorithm, weights_of_runner):
        for module_id, its in expected.items():
            shared = weights[module_id].keys() & its.keys()
            assert shared
            for name in shared:
                np.testing.assert_equal(weights[module_id][name], its[name], err_msg=module_id)


def copy_a_policy_in_each_way():
    config = with_two_agents(small_ppo(num_learners=1)).env_runners(num_env_runners=1)
    config.training(train_batch_size_per_learner=32, num_epochs=1)
    config.evaluation(evaluation_interval=1, evaluation_num_env_runners=1, evaluation_duration=1)
    with running(configure(config).build_algo()) as algorithm:
        learners = algorithm.learner_group

        def by_set_state(weights):
            algorithm.set_state({"learner_group": {"learner": {"rl_module": {"second": weights}}}})

        def by_restoring(_):
            path = (
                algorithm.save_to_path("saved") + "/learner_group/learner/rl_module/default_policy"
            )
            algorithm.restore_from_path(path, component="learner_group/learner/rl_module/second")

        def by_hand(weights):
            learners.foreach_learner(lambda learner: learner.module["second"].set_state(weights))
            for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
                group.sync_weights(from_worker_or_learner_group=learners, inference_only=True)

        for way in (
            by_set_state,
            lambda w: algorithm.set_weights({"second": w}),
            by_restoring,
            by_hand,
        ):
            algorithm.train()
            way(weights := algorithm.get_weights()["default_policy"])
            assert_everywhere(algorithm, {"default_policy": weights, "second": weights})
        algorithm.add_module("late", RLModuleSpec.from_module(algorithm.get_module("second")))
        assert_everywhere(algorithm, algorithm.get_weights())
        algorithm.train()  # The runners also take what is learned afterwards.
        assert_everywhere(algorithm, algorithm.get_weights())
        return algorithm.iteration


@on_cpus
@pytest.mark.old_releases
def test_one_policy_copied_into_another_reaches_every_copy(in_cluster):
    assert in_cluster(copy_a_policy_in_each_way) == 5


def play_against_earlier_selves():
    config = small_ppo(num_learners=2).callbacks(lambda: SelfPlayCallback(win_rate_threshold=-1))
    rules = {"longest": 6, "in_turns": True, "agents": [0, 1]}
    config.environment(Game, env_config=rules, disable_env_checking=True)
    config.training(train_batch_size_per_learner=32, num_epochs=1).env_runners(num_env_runners=1)
    config.multi_agent(policies={"main"}, policy_mapping_fn=lambda *_, **__: "main")
    league = {}
    with running(
        configure(config.multi_agent(policies_to_train=["main"])).build_algo()
    ) as algorithm:
        for number in (1, 2, 3):
            algorithm.train()
            league[f"main_v{number}"] = algorithm.get_module("main").get_state()
            assert_everywhere(algorithm, league)
        path = algorithm.save_to_path("league")
    with running(restore(path, num_learners=0)) as resumed:
        assert_everywhere(resumed, league)
    return league


@on_cpus
@pytest.mark.exhaustive
def test_rllibs_own_callback_for_self_play_keeps_each_opponent(in_cluster):
    first, *_, last = in_cluster(play_against_earlier_selves).values()
    assert any(not np.array_equal(first[name], last[name]) for name in first)


def roll_back_a_thread(name):
    config = CONFIGS[name]().learners(num_learners=2).env_runners(num_env_runners=1)
    with running(configure(config, timeout=60).build_algo()) as algorithm:
        train_until_it_moves(algorithm)
        state = algorithm.get_state()
        train_until_it_moves(algorithm)
        algorithm.train()  # It leaves batches in the queues, and later weights on their way.
        algorithm.set_state(state)
        assert_everywhere(algorithm, saved := state["learner_group"]["learner"]["rl_module"])
        for _ in range(100):
            algorithm.train()
            local, remote = algorithm.env_runner_group.foreach_env_runner(weights_of_runner)
            name = next(name for name in local["default_policy"] if "bias" in name)
            biases = [each["default_policy"][name] for each in (local, remote)]
            if not any(np.array_equal(each, saved["default_policy"][name]) for each in biases):
                return True
    return False


@on_cpus
@pytest.mark.old_releases
@pytest.mark.parametrize("name", ["IMPALA", "APPO"])
def test_a_rollback_of_learners_on_a_thread_holds_and_training_goes_on(name, in_cluster):
    assert in_cluster(roll_back_a_thread, name)


def filters_through_a_run(runners, evaluation_runners, options):
    config = small_ppo().environment(Walk, env_config={"longest": 20})
    config.env_runners(num_env_runners=runners, **options)
    config.env_runners(env_to_module_connector=lambda *_, **__: [Stateless(), MeanStdFilter()])
    config.evaluation(evaluation_num_env_runners=evaluation_runners, evaluation_duration=1)
    config.evaluation(evaluation_interval=99)
    with running(configure(config).build_algo()) as algorithm:
        for _ in range(3):
            algorithm.train()
        trained = algorithm.env_runner_group.foreach_env_runner(filters_of)[0]
        state, path = algorithm.get_state(), algorithm.save_to_path("saved")
        algorithm.evaluate()
        evaluating = algorithm.eval_env_runner_group.foreach_env_runner(filters_of)[-1]
        for set_again, source in (algorithm.set_state, state), (algorithm.restore_from_path, path):
            algorithm.train()
            set_again(source)
            for found in from_each_runner(algorithm, filters_of):
                np.testing.assert_equal(found, trained)
    other = {"create_local_env_runner": bool(runners)} if MAY_LACK_A_LOCAL_RUNNER else {}
    with running(restore(path, num_env_runners=0 if runners else 1, overrides=other)) as resumed:
        np.testing.assert_equal(from_each_runner(resumed, filters_of)[-1], trained)
        resumed.train()
        later = resumed.env_runner_group.foreach_env_runner(filters_of)
        resumed.restore_from_path(resumed.save_to_path(path))  # Over one with other folders.
        np.testing.assert_equal(resumed.env_runner_group.foreach_env_runner(filters_of), later)
    return trained["None"][0], evaluating["None"][0]


@on_cpus
@pytest.mark.old_releases
@pytest.mark.parametrize(
    ("runners", "evaluation_runners", "options"),
    [
        (0, 0, {}),
        (2, 1, {}),
        *([(2, 0, {"create_local_env_runner": False})] if MAY_LACK_A_LOCAL_RUNNER else []),
    ],
)
def test_filters_reach_evaluation_and_roll_back(runners, evaluation_runners, options, in_cluster):
    trained, evaluating = in_cluster(filters_through_a_run, runners, evaluation_runners, options)
    assert evaluating[0] > trained[0] > 150
    for _, mean, deviation in (trained, evaluating):  # Those of Walk's observations.
        np.testing.assert_allclose([mean, deviation], [[2] * 3, [1] * 3], atol=0.3)


@pytest.mark.old_releases
@given(st.lists(st.lists(st.integers(2, 30), min_size=3, max_size=3), min_size=1, max_size=4))
def test_merged_filters_hold_the_statistics_of_all_observations(rounds):
    central = EnvToModulePipeline(Walk.observation_space, connectors=[Stateless(), MeanStdFilter()])
    runners, seen = [copy.deepcopy(central) for _ in range(3)], []
    generator = np.random.default_rng(0)
    for counts in rounds:
        for runner, count in zip(runners, counts, strict=True):
            runner.set_state(central.get_state())
            for observation in generator.normal(count, 3, (count, 3)):
                runner.connectors[1]._filters[None](observation)
                seen.append(observation)
        merge_states(central, [runner.get_state() for runner in runners])
    found = central.connectors[1]._filters[None].running_stats
    np.testing.assert_allclose(found.mean, np.mean(seen, axis=0))
    np.testing.assert_allclose(found.var * (1 - 1 / found.n), np.var(seen, axis=0), rtol=1e-5)
