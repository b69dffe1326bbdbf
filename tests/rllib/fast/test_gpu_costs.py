"""What the fast paths cost a GPU: waits in a minibatch, copies in a step, and memory."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from anyreduce_rllib import configure
from anyreduce_rllib._fast.batches import as_arrays, as_tensors
from tests.rllib.fast.jobs import LSTM, MODEL, small
from tests.rllib.fast.test_twins import JOBS
from tests.support.machines import ONE_GPU, Host
from tests.support.processes import run

pytestmark = pytest.mark.exhaustive

COUNTING_GPU = Host(1, distributed=False)  # Always simulated: a real one has no counters.
NO_CLUSTER = {"RAY_ENABLE_AUTO_CONNECT": 0}
NAMES = "plain", "scheduled", "continuous", "LSTM", "images", "two agents", "nested actions"


def build(config, **options):
    configure(config.env_runners(num_gpus_per_env_runner=1), device="cuda", **options)
    runner = (MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner)(config=config)
    spec = config.get_multi_rl_module_spec(spaces=runner.get_spaces())
    learner = config.learner_class(config=config, module_spec=spec)
    learner.build()
    return runner, learner


def for_each_more(work, *names):
    """Return how the GPU's counters grow with each unit of `work`."""
    import simgpu

    def costs_of(units):
        before = simgpu.counters()[0]
        work(units)
        return np.array([simgpu.counters()[0][name] - before[name] for name in names])

    costs_of(30)  # For the proofs.
    return ((costs_of(12) - costs_of(4)) / 8).tolist()


def costs(name, **options):
    config = JOBS[name].config().env_runners(num_envs_per_env_runner=1)
    runner, learner = build(config.environment(env_config={"longest": 999}), **options)
    episodes = runner.sample(num_timesteps=48)

    def learn(minibatches):
        sizes = {"minibatch_size": 20, "num_epochs": 2, "num_total_minibatches": minibatches}
        learner.update(episodes=copy.deepcopy(episodes), shuffle_batch_per_epoch=True, **sizes)

    def sample(steps):
        runner.sample(num_timesteps=steps)

    return for_each_more(learn, "syncs"), for_each_more(sample, "host_to_device", "device_to_host")


def all_costs():
    return {name: costs(name) for name in NAMES}, costs("LSTM", fast_paths=False)


def test_a_minibatch_has_no_wait_and_a_step_has_one_copy_each_way():
    found, (stocks_waits, stocks_copies) = run(all_costs, host=COUNTING_GPU, env=NO_CLUSTER)
    assert found == dict.fromkeys(NAMES, ([0], [1, 1]))
    assert min(*stocks_waits, *stocks_copies) > 4


def there_and_back():
    """Of any dtype, size and layout, as a user's module may return them."""
    arrays = {"odd": np.ones(3, bool), "none": np.ones((0, 2), np.float32), "wide": np.arange(6)}
    arrays["rows"] = np.arange(6, dtype=np.float32).reshape(2, 3)
    there = as_tensors(arrays, "cuda")
    assert all(each.is_cuda for each in there.values())

    def with_views(columns):
        rows = columns["rows"]
        return columns | {"views": (rows[:1, -1], rows.T, rows[1, 1])}

    return as_arrays(with_views(there), torch.device("cuda")), with_views(arrays)


@pytest.mark.gpu
def test_a_batch_that_is_copied_at_once_keeps_its_values():
    np.testing.assert_equal(*run(there_and_back, host=ONE_GPU))


def peaks(model, observations):
    found = []
    for steps in (100, 800):
        config = small(model=model, observations=observations, longest=400)
        runner, learner = build(config.training(minibatch_size=50))
        episodes = runner.sample(num_timesteps=steps)
        learner.update(episodes=copy.deepcopy(episodes), minibatch_size=50)  # For Adam's state.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        learner.update(episodes=episodes, minibatch_size=50)
        found.append(torch.cuda.max_memory_allocated() - before)
    return found


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({"fcnet_hiddens": [256] * 3}, (3,)),
        (MODEL | LSTM | {"fcnet_hiddens": [256] * 3, "max_seq_len": 10}, (3,)),
        ({"conv_filters": [[64, 3, 1], [64, 3, 1]]}, (6, 6, 1)),
    ],
    ids=["MLP", "LSTM", "CNN"],
)
def test_ppos_peak_memory_follows_the_minibatch(model, shape):
    few, many = run(peaks, model, gym.spaces.Box(0, 1, shape), host=ONE_GPU, env=NO_CLUSTER)
    assert 0 < many < 1.3 * few
