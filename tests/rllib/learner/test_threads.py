"""IMPALA's learners train on every batch that they are sent, however unlike their speeds."""

import time

import pytest
import ray
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from anyreduce_rllib import configure
from tests.rllib.algorithms import CONFIGS
from tests.rllib.runs import look, on_each
from tests.support.machines import CPU


class Counts(IMPALATorchLearner):
    updates = delay = 0

    def update(self, *args, **kwargs):
        time.sleep(vars(self).pop("delay", 0))
        return super().update(*args, **kwargs)

    def after_gradient_based_update(self, *, timesteps):
        super().after_gradient_based_update(timesteps=timesteps)
        self.updates += 1


def send_bursts(queue_size):
    config = CONFIGS["IMPALA"]().learners(num_learners=2, learner_class=Counts)
    runner = SingleAgentEnvRunner(config=config.training(learner_queue_size=queue_size))
    learners = configure(config, timeout=60).build_learner_group(spaces=runner.get_spaces())
    for delay in (1.5, 0):
        learners.foreach_learner(lambda each: setattr(each, "delay", delay), remote_actor_ids=[1])  # noqa: B023
        for _ in range(3):
            shares = [ray.put(runner.sample(num_timesteps=32)) for _ in range(2)]
            learners.update(episodes_refs=shares, timesteps={}, async_update=True)
        on_each(learners, look)  # A pause, with batches still queued.
    updates = on_each(learners, lambda learner: learner.updates)
    learners.shutdown()
    return updates


@pytest.mark.parametrize("host", [CPU], ids=str)
@pytest.mark.parametrize("queue_size", [1, 3])
def test_no_batch_is_dropped_for_a_slow_learner_or_a_pause(queue_size, in_cluster):
    assert in_cluster(send_bursts, queue_size) == [6, 6]
