"""PPO under Tune, with a learner on each GPU."""

import os

import ray
import torch
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

FOLDER = os.getcwd()


class Save(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        (self.before, *_) = (each.get() for each in algorithm.learner_group.foreach_learner(look))

    def on_train_result(self, *, algorithm, **kwargs):
        for rank, each in enumerate(algorithm.learner_group.foreach_learner(look)):
            seen = {**each.get(), "before": self.before["weights"]}
            torch.save(seen, os.path.join(FOLDER, f"rank-{rank}.pt"))


def look(learner):
    weights = torch.nn.utils.parameters_to_vector(learner.module["default_policy"].parameters())
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    return {"weights": weights.detach().cpu(), "device": str(weights.device), "visible": visible}


gpus = torch.cuda.device_count()
ray.init(num_cpus=4, num_gpus=gpus, include_dashboard=False, object_store_memory=100 << 20)
config = (
    PPOConfig()
    .environment("CartPole-v1")
    .env_runners(num_env_runners=0)
    .learners(num_learners=gpus, num_gpus_per_learner=1)
    .training(train_batch_size_per_learner=128, minibatch_size=32, num_epochs=2)
    .rl_module(model_config={"fcnet_hiddens": [16]})
    .callbacks(Save)
)
once = tune.RunConfig(stop={"training_iteration": 1}, storage_path=FOLDER, verbose=0)
assert not tune.Tuner("PPO", param_space=config, run_config=once).fit().errors
