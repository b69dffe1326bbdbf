"""A script that knows nothing of anyreduce. It saves a checkpoint by itself, and one under Tune."""

import json
import os
from pathlib import Path

import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

ray.init(num_cpus=4, num_gpus=2, include_dashboard=False)
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
config.learners(num_learners=2, num_gpus_per_learner=1)
config.rl_module(model_config={"fcnet_hiddens": [4]})
config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)

algorithm = config.copy().build_algo()
algorithm.train()
algorithm.save_to_path(os.path.abspath("unedited/algorithm"))
weights = algorithm.learner_group.get_weights()
Path("expected.json").write_text(json.dumps({"weights": weights}, default=lambda w: w.tolist()))
algorithm.stop()

run = tune.RunConfig(
    name="experiment",
    storage_path=os.path.abspath("unedited"),
    stop={"training_iteration": 1},
    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
)
assert not tune.Tuner("PPO", param_space=config, run_config=run).fit().errors
