"""Connectors, callbacks, losses and modules of a user's. Each notes what it sees at every call."""

import functools
import types

import numpy as np
import torch
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.rllib.fast.jobs import SEEN, KeepsEpisodes

MODULE = "default_policy"


def note(name, value):
    SEEN[name].append(value.detach().cpu().numpy().copy() if torch.is_tensor(value) else value)


class WritesObservations(ConnectorV2):
    def __call__(self, *, batch, episodes, metrics=None, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            self.add_batch_item(batch, "obs", episode.get_observations(-1) / 2, episode)
        if metrics:
            metrics.log_value("written", len(episodes), reduce="sum")
        return batch


class FlipsActions(ConnectorV2):
    def __call__(self, *, batch, **_):
        for actions in batch["actions"].values():
            actions[0] = 1 - actions[0]
            note("flipped", actions[0])
        return batch


class Meddles(KeepsEpisodes):
    """In the middle of sampling, it adds a hook to a layer and a piece to a pipeline."""

    def on_episode_step(self, *, env_runner, metrics_logger, **_):
        metrics_logger.log_value("steps", 1, reduce="sum")
        metrics_logger.log_value("latest", len(SEEN["steps"]), window=2)
        note("steps", float(metrics_logger.peek("steps")))
        if len(SEEN["steps"]) == 10:
            self.hook = env_runner.module.pi.register_forward_hook(lambda *io: note("pi", io[2]))
            env_runner._module_to_env.insert_before("NormalizeAndClipActions", FlipsActions())
        elif len(SEEN["steps"]) == 20:
            self.hook.remove()
            env_runner._module_to_env.remove("FlipsActions")


class AddsToTheLoss(PPOTorchLearner):
    """It also changes its minibatch in place, reads one of stock's metrics and replaces another."""

    def compute_loss_for_module(self, *, module_id, batch, fwd_out, **options):
        batch["advantages"].mul_(2)
        given = {"module_id": module_id, "batch": batch, "fwd_out": fwd_out}
        loss = super().compute_loss_for_module(**given, **options)
        if len(SEEN["losses"]) % 3 == 1:
            note("kl", float(self.metrics.peek((module_id, "mean_kl_loss"))))
        self.metrics.log_value((module_id, "entropy"), loss * 0 + 7, window=1)
        note("losses", loss)
        return loss + fwd_out["action_dist_inputs"].square().mean()


class WatchesTheStep(PPOTorchLearner):
    def apply_gradients(self, gradients_dict):
        note("gradients", torch.cat([each.grad.flatten() for each in gradients_dict]))
        note("vf_loss", float(self.metrics.peek((MODULE, "vf_loss"))))
        super().apply_gradients(gradients_dict)


class MixesRows(DefaultPPOTorchRLModule):
    """Its values depend on the whole batch, on the mode and on random numbers."""

    def setup(self):
        super().setup()
        self.norm, self.dropout = torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.1)

    def get_non_inference_attributes(self):
        return [*super().get_non_inference_attributes(), "norm"]

    def _forward(self, batch, **options):
        note("modes", self.dropout.training)
        return super()._forward({**batch, "obs": self.dropout(batch["obs"])}, **options)

    def compute_values(self, batch, embeddings=None):
        values = super().compute_values(batch, embeddings)
        note("rows", len(values))
        values.register_hook(lambda gradient: gradient / 2)
        return self.dropout(self.norm(values[:, None]))[:, 0]


class Tempered(DefaultPPOTorchRLModule):
    def get_inference_action_dist_cls(self):
        return tempered(super().get_inference_action_dist_cls())


@functools.cache
def tempered(stock):
    """It has the name of RLlib's class, and RLlib makes the subclass that is used."""

    class TorchCategorical(stock):
        def __init__(self, logits):
            note("distributions", logits.shape[0])
            super().__init__(logits=logits / 3)

    return TorchCategorical.get_partial_dist_cls()


class LoopsItself(PPOTorchLearner):
    """It reads each minibatch's losses, and changes the whole batch between two of them."""

    def update(self, *, training_data, timesteps, **_):
        training_data.solve_refs()
        batch = self._make_batch_if_necessary(training_data)
        self._weights_seq_no += 1
        for minibatch in MiniBatchCyclicIterator(batch, num_epochs=2, minibatch_size=20):
            note("losses", self._update(minibatch.policy_batches)[1][MODULE])
            batch[MODULE]["advantages"] = batch[MODULE]["advantages"] * 0.5
        self.after_gradient_based_update(timesteps=timesteps)
        return self.metrics.reduce()


class ScalesItsRewards(DQNTorchLearner):
    def compute_loss_for_module(self, *, batch, **options):
        batch["rewards"] *= 0.5
        return super().compute_loss_for_module(batch=batch, **options)


def replace_a_method(algorithm):
    algorithm.train()  # So that the proofs are over.
    stock = (head := algorithm.env_runner.module.pi)._forward

    @torch.no_grad()
    def cooler(_, inputs):
        return stock(inputs) * 2

    head._forward = types.MethodType(cooler, head)


@functools.cache
def hook_every_optimizer():
    register_optimizer_step_pre_hook(lambda optimizer, *_: note("stepped", len(optimizer.state)))


def hook_a_gradient(algorithm):
    hook_every_optimizer()
    weight = algorithm.learner_group._learner.module[MODULE].pi.net.mlp[0].weight
    weight.register_hook(lambda gradient: note("hooked", gradient) or gradient * 3)


def freeze_a_layer(algorithm):
    next(algorithm.learner_group._learner.module[MODULE].parameters()).requires_grad_(False)


def limit_the_deviation(algorithm):
    for module in (algorithm.learner_group._learner.module[MODULE], algorithm.env_runner.module):
        module.pi.log_std_clip_param_const.fill_(np.float32(0.2))
