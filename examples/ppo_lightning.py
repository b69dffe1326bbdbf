"""PPO in Lightning, on the best device present. Exits non-zero if the agent misses its target.

python ppo_lightning.py
python ppo_lightning.py --env Pendulum-v1 --discount 0.9 --target -300
"""

import argparse
import collections
import sys
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import anyreduce
from anyreduce_lightning import AnyReduceStrategy

ENVS = 8  # Shared out among the ranks, as each minibatch is.
STEPS = 256  # In each environment, in each iteration.
PASSES, MINIBATCHES = 8, 8
GAE_LAMBDA, CLIP = 0.95, 0.2


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Shows the commands above as they are written, and each option's default."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--env", "--environment", default="CartPole-v1", help="a gymnasium id")
    parser.add_argument("--ranks", type=int, default=1, help="how many devices")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
    parser.add_argument("--backend", default="auto", help="auto, nccl, shm or gloo")
    parser.add_argument("--discount", type=float, default=0.99, help="of each later reward")
    parser.add_argument("--target", type=float, help="the mean return to stop at, if not the env's")
    parser.add_argument("--iterations", type=int, default=100, help="give up after this many")
    arguments = parser.parse_args()
    if min(arguments.ranks, arguments.iterations) < 1:
        parser.error("--ranks and --iterations must be at least 1")
    if arguments.target is None:
        with gym.make(arguments.env) as env:
            arguments.target = env.spec and env.spec.reward_threshold
    return arguments


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class PPO(L.LightningModule):
    """Each Lightning epoch is one PPO iteration: play for a while, then learn from that."""

    def __init__(self, env_id: str, ranks: int, discount: float, target: float | None) -> None:
        super().__init__()
        self.envs = [make_env(env_id) for _ in range(max(ENVS // ranks, 1))]
        self.discount, self.target, self.learned = discount, target, False
        self.returns: collections.deque[float] = collections.deque(maxlen=20)

        inputs = gym.spaces.flatdim(self.envs[0].observation_space)
        outputs = gym.spaces.flatdim(self.envs[0].action_space)
        self.actor, self.critic = network(inputs, outputs), network(inputs, 1)
        continuous = isinstance(self.envs[0].action_space, gym.spaces.Box)
        self.log_std = nn.Parameter(torch.zeros(outputs)) if continuous else None

    def policy(self, observations: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=self.actor(observations))
        return Independent(Normal(self.actor(observations), self.log_std.exp()), 1)

    def on_train_start(self) -> None:
        torch.manual_seed(self.global_rank)  # Each rank plays games of its own.
        seeds = range(self.global_rank * ENVS, (self.global_rank + 1) * ENVS)
        self.latest = [env.reset(seed=seed)[0] for env, seed in zip(self.envs, seeds, strict=False)]
        self.started = time.monotonic()

    def on_train_epoch_start(self) -> None:
        self.experience = self.play()

    def train_dataloader(self) -> Any:
        return Minibatches(STEPS * len(self.envs))

    def training_step(self, indices: Tensor) -> Tensor:
        observations, actions, old_log_probs, advantages, targets = (
            column[indices] for column in self.experience
        )
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratio = (self.policy(observations).log_prob(actions) - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        return nn.functional.mse_loss(self.critic(observations)[:, 0], targets) - gain.mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def on_train_epoch_end(self) -> None:
        own = torch.tensor([sum(self.returns), len(self.returns)], device=self.device).float()
        total, episodes = self.trainer.strategy.reduce(own, reduce_op="sum")
        mean_return, seconds = float(total / episodes), time.monotonic() - self.started
        progress = f"mean return {mean_return:6.1f}  {seconds:4.0f} s"
        self.print(f"iteration {self.current_epoch + 1:3}  {progress}", flush=True)
        if self.target is not None:
            self.learned = self.trainer.should_stop = mean_return >= self.target

    @torch.no_grad()
    def play(self) -> list[Tensor]:
        """Observations, actions, their log-probabilities, advantages, and the critic's targets."""
        rows = []
        for _ in range(STEPS):
            observations = self.to_tensor(self.latest)
            policy = self.policy(observations)
            actions = policy.sample()
            outcomes = [self.act(i, action) for i, action in enumerate(actions.cpu().numpy())]
            columns = map(self.to_tensor, zip(*outcomes, strict=True))
            rows.append((observations, actions, policy.log_prob(actions), *columns))
        observations, actions, log_probs, after, rewards, terminated, ended = map(
            torch.stack, zip(*rows, strict=True)
        )

        values, next_values = self.critic(observations)[..., 0], self.critic(after)[..., 0]
        advantages = rewards + self.discount * next_values * (1 - terminated) - values
        carried = self.discount * GAE_LAMBDA * (1 - ended)
        for step in reversed(range(STEPS - 1)):
            advantages[step] += carried[step] * advantages[step + 1]
        experience = (observations, actions, log_probs, advantages, advantages + values)
        return [column.flatten(0, 1) for column in experience]

    def act(self, index: int, action: Any) -> tuple[Any, float, bool, bool]:
        env = self.envs[index]
        observation, reward, terminated, truncated, info = env.step(action)
        if ended := terminated or truncated:
            self.returns.append(float(info["episode"]["r"]))
        self.latest[index] = env.reset()[0] if ended else observation
        return observation, float(reward), terminated, ended

    def to_tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.float32)).to(self.device)


class Minibatches:
    """Indices into the latest experience, shuffled anew for each pass over it."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __iter__(self) -> Iterator[Tensor]:
        for _ in range(PASSES):
            yield from torch.randperm(self.size).chunk(MINIBATCHES)


def make_env(env_id: str) -> gym.Env[Any, Any]:
    env = gym.make(env_id)
    if isinstance(env.action_space, gym.spaces.Box):
        env = gym.wrappers.ClipAction(env)
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(env))


def make_trainer(arguments: argparse.Namespace) -> L.Trainer:
    # Lightning takes a kind of device and a count. Given one GPU, the ranks share it.
    accelerator, _, index = arguments.device.strip().lower().partition(":")
    if accelerator.isdecimal():
        accelerator, index = "cuda", accelerator
    shared = [torch.device("cuda", int(index))] * arguments.ranks if index else None
    return L.Trainer(
        # The one line that anyreduce needs. strategy="anyreduce" does as well, given no options.
        strategy=AnyReduceStrategy(backend=arguments.backend, parallel_devices=shared),
        accelerator=accelerator,
        devices=[int(index)] if index else arguments.ranks,
        max_epochs=arguments.iterations,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main() -> None:
    arguments = parse_arguments()
    L.seed_everything(0, verbose=False)
    model = PPO(arguments.env, arguments.ranks, arguments.discount, arguments.target)
    try:
        trainer = make_trainer(arguments)
        trainer.fit(model)
    except anyreduce.AnyReduceError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if not trainer.is_global_zero:
        return
    if arguments.target is None:
        print(f"Trained. {arguments.env} has no target of its own: give one with --target.")
    elif model.learned:
        print(f"Learned: the mean return reached {arguments.target:g}.")
    else:
        sys.exit(f"Did not reach a mean return of {arguments.target:g}.")


if __name__ == "__main__":
    main()
