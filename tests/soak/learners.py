"""One PPO run on CartPole, whose learners are killed at random moments."""

import argparse
import contextlib
import logging
import os
import random
import statistics
import sys
import threading
import time

import gymnasium as gym
import psutil
import ray
import torch
from tabulate import tabulate

from anyreduce_rllib import configure
from anyreduce_rllib._driver.restarts import Restarts
from tests.rllib.runs import look, on_each, running, small_ppo
from tests.soak.endurance import Resources
from tests.support.clusters import cluster, living_actors
from tests.support.processes import wait_until

TARGET = 200
MEMORY_LIMIT = 16 << 20  # For 50 kills. The driver grows by about 0.3 MiB with each.


def make_config(learners, options):
    config = small_ppo(num_learners=learners).env_runners(num_envs_per_env_runner=8)
    config.training(
        train_batch_size_per_learner=1024, minibatch_size=128, num_epochs=8, lr=1e-3
    ).training(lambda_=0.95, vf_clip_param=1e4)
    config.rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    config.reporting(metrics_num_episodes_for_smoothing=20).debugging(seed=options.seed)
    return configure(config, device=options.device, max_restarts=options.kills)


def start_one_learner(options):
    config, started = make_config(1, options), time.monotonic()
    learners = config.build_learner_group(env=gym.make(config.env))
    seconds = time.monotonic() - started
    learners.shutdown()
    return seconds


def note_recoveries():
    """Returns a list, which gets the time at which each one ends."""
    ends, stock = [], Restarts._recover

    def recover(restarts, error):
        stock(restarts, error)
        ends.append(time.monotonic())

    Restarts._recover = recover
    return ends


class Killer(threading.Thread):
    """Kills a learner after each delay. The second is drawn from those that live by then."""

    def __init__(self, first_victim, delays, chance):
        super().__init__()
        self.victim, self.delays, self.chance, self.times = first_victim, delays, chance, []

    def run(self):
        for delay in self.delays:
            time.sleep(delay)
            while self.times and not self.choose_another():
                time.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(self.victim).kill()
            self.times.append(time.monotonic())

    def choose_another(self):
        actors = ray._private.state.actors().values()
        pids = sorted({each["Pid"] for each in actors if each["State"] == "ALIVE"} - {self.victim})
        self.victim = self.chance.choice(pids) if pids else self.victim
        return bool(pids)


def resources(learners):
    return [Resources.now(), *on_each(learners, lambda _: Resources.now())]


def soak(options):
    chance, ends, recoveries = random.Random(options.seed), note_recoveries(), []
    start_up = statistics.median(start_one_learner(options) for _ in range(3))
    shared_files, growth = set(os.listdir("/dev/shm")), []
    with running(make_config(2, options).build_algo()) as algorithm:
        learners, kills, baseline = algorithm.learner_group, 0, None
        iteration = (result := algorithm.train())["time_this_iter_s"]
        first_return = result["env_runners"]["episode_return_mean"]
        while kills < options.kills:
            pids = on_each(learners, lambda _: os.getpid())
            # At first the same learner survives each time, so that a leak would add up in it.
            is_early = kills < options.kills // 3
            delays = [chance.uniform(0, iteration)]
            if not is_early and chance.random() < 0.2 and kills + 1 < options.kills:
                delays.append(chance.uniform(0, start_up))  # During the restart.
            killer = Killer(pids[1] if is_early else chance.choice(pids), delays, chance)
            killer.start()
            while killer.is_alive() or not ends or ends[-1] < killer.times[-1]:
                result = algorithm.train()
            kills += len(delays)
            if len(delays) == 1:
                recoveries.append(ends[-1] - killer.times[0])

            first, second = on_each(learners, look)
            assert torch.equal(first["weights"], second["weights"]), "the learners differ"
            assert first["adapted"] == second["adapted"], "their coefficients differ"
            wait_until(lambda: len(living_actors()) == 2)
            if kills == 2:
                baseline = resources(learners)
            elif kills == options.kills // 3 and baseline:
                growth.append(
                    ["The survivor", kills - 2, *grown(baseline[1], resources(learners)[1])]
                )
            mean_return = result["env_runners"]["episode_return_mean"]
            print(f"{kills} kills, mean return {mean_return:.0f}", file=sys.stderr, flush=True)
        growth.append(["The driver", kills - 2, *grown(baseline[0], resources(learners)[0])])
        restarts = algorithm.train()["anyreduce"]["restarts"]
    wait_until(lambda: not living_actors())

    recovery = statistics.median(recoveries)
    print(tabulate(growth, ["Growth in", "Kills", "Bytes", "Descriptors", "Threads", "Processes"]))
    print(
        f"{kills} kills, {restarts} restarts. Mean return {first_return:.0f} to {mean_return:.0f}."
    )
    print(f"Recovery: median {recovery:.1f} s, longest {max(recoveries):.1f} s.")
    print(f"One learner starts in {start_up:.1f} s. The ratio is {recovery / start_up:.2f}.")
    assert mean_return >= TARGET, "it has not learned"
    assert set(os.listdir("/dev/shm")) <= shared_files, "shared memory is left"
    assert all(memory <= MEMORY_LIMIT and max(rest) <= 0 for _, _, memory, *rest in growth), "leak"


def grown(before, after):
    return [new - old for old, new in zip(before, after, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.soak.learners", description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="at least 9")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("anyreduce").setLevel(logging.ERROR)
    with cluster():
        soak(options)
