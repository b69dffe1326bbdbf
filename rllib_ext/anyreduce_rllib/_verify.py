"""Trains the model of `anyreduce test` through RLlib, on a Ray cluster of its own."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from anyreduce import Plan
from anyreduce._adapter import parity
from anyreduce_rllib._api import configure, plan_of
from anyreduce_rllib._compat import HAS_TRAINING_DATA, LEARNERS_TAKE_THE_CLASS

# RLlib asks for them. Nothing acts.
_SPACES: tuple[Any, Any] = gym.spaces.Discrete(1), gym.spaces.Discrete(1)


class _Module(TorchRLModule):
    def setup(self) -> None:
        self.model = parity.make_model()
        self.before = parity.weights_of(self.model)

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        # Older Rays leave the columns of a ready-made batch in NumPy.
        rows = torch.as_tensor(batch["obs"]).to(next(self.parameters()))
        return {"loss": parity.loss(self.model, rows)}


class _Learner(TorchLearner):
    def compute_loss_for_module(self, *, fwd_out: dict[str, Any], **kwargs: Any) -> Any:
        return fwd_out["loss"]

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        module: Any = self.module[module_id]
        optimizer, parameters = parity.make_optimizer(module), list(module.parameters())
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=parameters)


def train(device: str, ranks: int) -> tuple[Plan, list[parity.Trained]]:
    if device == "xpu":
        raise parity.NotApplicable("Intel GPUs serve one learner only.")
    config = PPOConfig().learners(num_learners=ranks if ranks > 1 else 0)
    (config.learners if LEARNERS_TAKE_THE_CLASS else config.training)(learner_class=_Learner)
    config.add_default_connectors_to_learner_pipeline = False
    config.rl_module(rl_module_spec=RLModuleSpec(_Module, *_SPACES, model_config={}))
    configure(config, device, timeout=parity.TIMEOUT)

    _start_ray(ranks)
    learners: Any = config.build_learner_group(spaces={DEFAULT_MODULE_ID: _SPACES})
    try:
        update = learners.update if HAS_TRAINING_DATA else learners.update_from_batch
        for _ in range(parity.STEPS):
            rows = SampleBatch({"obs": parity.whole_batch(ranks).numpy()})
            update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: rows}, len(rows)))
        return plan_of(learners), [each.get() for each in learners.foreach_learner(_trained)]
    finally:
        learners.shutdown()


def _start_ray(ranks: int) -> None:
    # Without this file in the home folder, Ray asks cloud-metadata services where it is running.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = os.environ["USERPROFILE"] = os.getcwd()
    ray.init(
        "local",
        num_cpus=ranks,
        num_gpus=torch.cuda.device_count(),  # Ray does not find those of every machine.
        object_store_memory=100 << 20,
        include_dashboard=False,
    )


def _trained(learner: Any) -> parity.Trained:
    module = learner.module[DEFAULT_MODULE_ID]
    return parity.Trained.of(module.model, module.before)
