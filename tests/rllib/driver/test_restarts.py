"""With max_restarts, train() replaces a learner that dies or freezes, and goes on."""

import contextlib
import logging.handlers
import os
import re
from pathlib import Path

import psutil
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner

import anyreduce
from anyreduce_rllib import configure, restore
from tests.rllib.algorithms import CONFIGS
from tests.rllib.driver.test_replay import steps_of_adam
from tests.rllib.driver.test_resuming import COSINE
from tests.rllib.runs import assert_trained_as_one_model, look, on_each, running, small_ppo
from tests.rllib.test_algorithms import swap_the_second_agent, train_until_it_moves
from tests.support.clusters import cluster, living_actors
from tests.support.machines import CPU, ONE_GPU, Host, weights
from tests.support.processes import caught, run, wait_until

AS_ON_WINDOWS = Host(2, nccl="absent", gloo="no-transport")


@contextlib.contextmanager
def warnings_of_restarts():
    handler, found = logging.handlers.BufferingHandler(capacity=100), []
    logging.getLogger("anyreduce").addHandler(handler)
    try:
        yield found
    finally:
        logging.getLogger("anyreduce").removeHandler(handler)
        messages = (record.getMessage() for record in handler.buffer)
        found.extend(message for message in messages if "Restart" in message)


def fail_in_a_step(learner, how, after, armed):
    """Fail once `after` more steps of the optimizers have been taken."""
    stock, steps = learner.apply_gradients, iter(range(after))

    def apply_gradients(gradients):
        stock(gradients)
        # APPO trains on a thread, which may get here before the driver has its answer.
        if armed.exists() and next(steps, None) is None:
            if how == "raises":
                raise ZeroDivisionError("the first cause")
            psutil.Process().suspend() if how == "freezes" else psutil.Process().kill()

    learner.apply_gradients = apply_gradients


def arrange(algorithm, victims, how="dies", after=0):
    """Returns the victims' processes."""
    learners, armed = algorithm.learner_group, Path("armed").absolute()
    armed.unlink(missing_ok=True)
    pids = on_each(learners, lambda _: os.getpid())
    learners.foreach_learner(
        fail_in_a_step, remote_actor_ids=victims, how=how, after=after, armed=armed
    )
    armed.touch()
    return [psutil.Process(pids[victim]) for victim in victims]


def everything(learner):
    optimizer = learner.get_optimizer()
    return {
        "weights": weights(learner.module["default_policy"]),
        "optimizer": [
            {k: v.cpu().clone() for k, v in each.items()} for each in optimizer.state.values()
        ],
        "lr": optimizer.param_groups[0]["lr"],
        "kl": learner.curr_kl_coeffs_per_module["default_policy"].item(),
    }


class RemembersItsStart(PPOTorchLearner):
    def before_gradient_based_update(self, *, timesteps):
        self.start = everything(self)
        super().before_gradient_based_update(timesteps=timesteps)


def lose_ppo_learners(learners, victims, backend="auto"):
    config = small_ppo(num_learners=learners).update_from_dict(COSINE)
    config.training(learner_class=RemembersItsStart, kl_target=9)
    configure(config, device="auto", backend=backend, max_restarts=1)
    with running(config.build_algo()) as algorithm, warnings_of_restarts() as warnings:
        group, counts = algorithm.learner_group, [algorithm.train()["anyreduce"]["restarts"]]
        before, places = on_each(group, everything)[0], on_each(group, look)
        arrange(algorithm, victims, after=3)
        result = algorithm.train()
        counts.append(result["anyreduce"]["restarts"])
        starts, after = on_each(group, lambda learner: learner.start), on_each(group, look)
        assert torch.equal(weights(algorithm.env_runner.module.pi), on_each(group, policy_of)[0])
        assert result["learners"]["default_policy"]["num_module_steps_trained"] > 0
        rates = on_each(group, lambda learner: everything(learner)["lr"])

        whole = on_each(group, everything)[0]
        arrange(algorithm, victims, after=3)
        error = caught(algorithm.train)
        path = len(victims) < learners and algorithm.save_to_path(os.path.abspath("saved"))
    wait_until(lambda: not living_actors())
    if path:
        with running(restore(path, num_learners=0)) as resumed:
            torch.testing.assert_close(
                on_each(resumed.learner_group, everything)[0], whole, rtol=0, atol=0
            )
    found = {"counts": counts, "before": before, "starts": starts, "rates": rates}
    return found | {"warnings": warnings, "error": error, "stages": (places, after)}


def policy_of(learner):
    return weights(learner.module["default_policy"].pi)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("learners", "victims", "backend", "host"),
    [
        pytest.param(2, [0], "auto", ONE_GPU, marks=pytest.mark.old_releases),
        pytest.param(2, [0], "auto", AS_ON_WINDOWS, marks=pytest.mark.exhaustive),
        pytest.param(1, [0], "auto", ONE_GPU, marks=pytest.mark.exhaustive),
        pytest.param(2, [0, 1], "auto", ONE_GPU, marks=pytest.mark.exhaustive),
        pytest.param(2, [1], "nccl", Host(2, nccl="working"), marks=pytest.mark.exhaustive),
        pytest.param(3, [1], "gloo", CPU, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_ppo_goes_on_from_before_the_update_that_was_cut_short(
    learners, victims, backend, host, in_cluster
):
    found = in_cluster(lose_ppo_learners, learners, victims, backend)
    assert found["counts"] == [0, 1]
    torch.testing.assert_close(found["starts"], [found["before"]] * learners, rtol=0, atol=0)
    assert found["rates"] == pytest.approx([0.75 * small_ppo().lr] * learners)  # Of the cosine.
    before, after = found["stages"]
    assert_trained_as_one_model(
        before, after, [place for each in before for place in each["seen_on"]]
    )
    (warning,) = found["warnings"]
    assert all(f"Lost learner {victim}: ActorDiedError" in warning for victim in victims)
    assert ("a survivor" if len(victims) < learners else "a copy") in warning
    with pytest.raises(anyreduce.CollectiveError, match=r"max_restarts=1\.\nLost learner"):
        raise found["error"]
    assert re.findall(r"Lost learner (\d)", str(found["error"])) == list(map(str, victims))


def lose_a_learner(name, learners, victim, how):
    config = CONFIGS[name.removesuffix("-with-a-runner")]().learners(num_learners=learners)
    config.env_runners(num_env_runners=int(name.endswith("runner")))
    configure(config, device="auto", max_restarts=1, timeout=8 if how == "freezes" else 60)
    with running(config.build_algo()) as algorithm, warnings_of_restarts() as warnings:
        train_until_it_moves(algorithm)
        steps = steps_of_adam(algorithm)
        (process,) = arrange(algorithm, [victim], how, after=1)
        wait_until(lambda: algorithm.train()["anyreduce"]["restarts"])
        wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
        assert steps_of_adam(algorithm) >= steps > 0
        stages = train_until_it_moves(algorithm)
        first = runners_weights(algorithm)
        wait_until(lambda: algorithm.train() and not torch.equal(runners_weights(algorithm), first))
        assert algorithm.env_runner_group.num_remote_worker_restarts() == 0
    wait_until(lambda: not living_actors())
    return stages, warnings


def runners_weights(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(lambda runner: weights(runner.module))[-1]


def case(*values, mark="exhaustive"):
    return pytest.param(*values, marks=[getattr(pytest.mark, mark)] if mark else [])


@pytest.mark.gpu
@pytest.mark.parametrize("host", [ONE_GPU], ids=str)
@pytest.mark.parametrize(
    ("name", "learners", "victim", "how"),
    [
        case("DQN", 2, 0, "freezes"),
        case("APPO-with-a-runner", 2, 0, "dies", mark=None),
        case("APPO", 2, 1, "freezes"),
        case("APPO", 2, 0, "freezes"),
        case("APPO-with-a-runner", 1, 0, "dies"),
        case("DQN", 1, 0, "dies"),
        case("IMPALA-aggregators", 2, 1, "dies"),
        case("PPO", 1, 0, "freezes", mark=None),
        case("SAC", 2, 1, "dies"),
    ],
)
def test_each_algorithm_trains_on_as_one_model(name, learners, victim, how, in_cluster):
    stages, (warning,) = in_cluster(lose_a_learner, name, learners, victim, how)
    assert_trained_as_one_model(*stages, ["GPU 0"] * learners)
    cause = "ActorDiedError" if how == "dies" else "TimeoutError"
    assert re.findall(r"Lost learner (\d): (\w+)", warning) == [(str(victim), cause)]


def raise_in_a_learner():
    config = configure(small_ppo(num_learners=2), max_restarts=5)
    with running(config.build_algo()) as algorithm, warnings_of_restarts() as warnings:
        arrange(algorithm, [1], "raises")
        errors = [caught(algorithm.train) for _ in range(2)]
    return isinstance(errors[0], ZeroDivisionError), str(errors[1]), warnings


@pytest.mark.parametrize("host", [CPU], ids=str)
def test_an_error_in_the_users_code_is_raised(in_cluster):
    is_the_users, later, warnings = in_cluster(raise_in_a_learner)
    assert is_the_users
    assert "ZeroDivisionError: the first cause" in later
    assert warnings == []


class DiesWhileItIsBuilt(PPOTorchLearner):
    def build(self):
        with contextlib.suppress(FileNotFoundError):
            Path(self.config.learner_config_dict["flag"]).unlink()
            psutil.Process().kill()
        super().build()


def lose_learners_between_iterations():
    flag = Path("die").absolute()
    config = CONFIGS["PPO-two-agents"]().learners(num_learners=2)
    config.training(learner_class=DiesWhileItIsBuilt, learner_config_dict={"flag": str(flag)})
    with running(configure(config, max_restarts=9).build_algo()) as algorithm:
        learners = algorithm.learner_group

        def kill(*victims):
            pids = on_each(learners, lambda _: os.getpid())
            for victim in victims:
                psutil.Process(pids[victim]).kill()

        swap_the_second_agent(algorithm)
        before = on_each(learners, lambda learner: look(learner, "third"))
        kill(0, 1)
        path = algorithm.save_to_path(os.path.abspath("saved"))
        algorithm.train()
        kill(1)
        flag.touch()  # The first replacement dies too.
        algorithm.restore_from_path(path)
        kill(0, 1)
        after = on_each(learners, lambda learner: look(learner, "third"))
        modules = on_each(learners, lambda learner: sorted(learner.module.keys()))
        return before, after, modules, algorithm.train()["anyreduce"]["restarts"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("host", [CPU], ids=str)
def test_saving_restoring_and_added_modules_outlast_learners(in_cluster):
    before, after, modules, restarts = in_cluster(lose_learners_between_iterations)
    assert all(torch.equal(each["weights"], before[0]["weights"]) for each in after)
    assert modules == [["default_policy", "third"]] * 2
    assert restarts == 4


def kill_after_the_first_iteration(*, algorithm, result, **_):
    if result["training_iteration"] == 1:
        psutil.Process(on_each(algorithm.learner_group, lambda _: os.getpid())[0]).kill()


def lose_a_learner_under_tune():
    config = small_ppo(num_learners=2).callbacks(on_train_result=kill_after_the_first_iteration)
    run_config = tune.RunConfig(
        stop={"training_iteration": 3},
        storage_path=os.getcwd(),
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    with cluster():
        configure(config, device="cuda", max_restarts=1)
        (result,) = tune.Tuner(PPO, param_space=config, run_config=run_config).fit()
    return result.error, result.metrics


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_a_tune_trial_replaces_a_learner_within_its_own_resources():
    error, metrics = run(lose_a_learner_under_tune, host=Host(2), env={"PYTHONIOENCODING": "utf-8"})
    assert error is None
    assert (metrics["training_iteration"], metrics["anyreduce"]["restarts"]) == (3, 1)


@pytest.mark.parametrize("value", [-1, True, 1.5, "3", None])
def test_max_restarts_is_a_count(value):
    with pytest.raises(anyreduce.OptionError, match="Give a whole number"):
        configure(small_ppo(), max_restarts=value)


def test_offline_data_is_refused():
    config = small_ppo(num_learners=1).offline_data(input_="rows.parquet")
    with pytest.raises(anyreduce.OptionError, match="max_restarts cannot serve offline data"):
        configure(config, max_restarts=1).validate()
