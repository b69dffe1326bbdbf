"""PPO in plain PyTorch, on the best device present. Exits non-zero if the agent misses its target.

python ppo_torch.py
python ppo_torch.py --env Pendulum-v1 --discount 0.9 --target -300
"""

import argparse
import collections
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import anyreduce

ENVS = 8  # Shared out among the ranks, as each minibatch is.
STEPS = 256  # In each environment, in each iteration.
PASSES, MINIBATCHES = 8, 8
GAE_LAMBDA, CLIP = 0.95, 0.2


class HelpFormatter(argparse.RawDescriptionHelpFormatter, argparse.ArgumentDefaultsHelpFormatter):
    """Shows the commands above as they are written, and each option's default."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=HelpFormatter)
    parser.add_argument("--env", "--environment", default="CartPole-v1", help="a gymnasium id")
    parser.add_argument("--ranks", default="1", help="how many, or auto for one on each GPU")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1, ...")
    parser.add_argument("--backend", default="auto", help="auto, nccl, shm or gloo")
    parser.add_argument("--discount", type=float, default=0.99, help="of each later reward")
    parser.add_argument("--target", type=float, help="the mean return to stop at, if not the env's")
    parser.add_argument("--iterations", type=int, default=100, help="give up after this many")
    arguments = parser.parse_args()
    if arguments.iterations < 1:
        parser.error("--iterations must be at least 1")
    if arguments.target is None:
        with gym.make(arguments.env) as env:
            arguments.target = env.spec and env.spec.reward_threshold
    return arguments


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__()
        inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        self.actor, self.critic = network(inputs, outputs), network(inputs, 1)
        continuous = isinstance(env.action_space, gym.spaces.Box)
        self.log_std = nn.Parameter(torch.zeros(outputs)) if continuous else None

    def policy(self, observations: Tensor) -> Distribution:
        if self.log_std is None:
            return Categorical(logits=self.actor(observations))
        return Independent(Normal(self.actor(observations), self.log_std.exp()), 1)

    def forward(self, observations: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each action, and the value of each observation."""
        return self.policy(observations).log_prob(actions), self.critic(observations)[..., 0]


class Games:
    """One rank's share of the environments."""

    def __init__(self, env_id: str, group: anyreduce.Group) -> None:
        self.envs = [make_env(env_id) for _ in range(max(ENVS // group.world_size, 1))]
        self.latest = [env.reset(seed=group.rank * ENVS + i)[0] for i, env in enumerate(self.envs)]
        self.returns: collections.deque[float] = collections.deque(maxlen=20)
        self.device = group.device

    @torch.no_grad()
    def play(self, agent: Agent, discount: float) -> list[Tensor]:
        """Observations, actions, their log-probabilities, advantages, and the critic's targets."""
        rows = []
        for _ in range(STEPS):
            observations = self.to_tensor(self.latest)
            actions = agent.policy(observations).sample()
            outcomes = [self.act(i, action) for i, action in enumerate(actions.cpu().numpy())]
            rows.append((observations, actions, *map(self.to_tensor, zip(*outcomes, strict=True))))
        observations, actions, after, rewards, terminated, ended = map(
            torch.stack, zip(*rows, strict=True)
        )

        log_probs, values = agent(observations, actions)
        advantages = rewards + discount * agent.critic(after)[..., 0] * (1 - terminated) - values
        for step in reversed(range(STEPS - 1)):
            advantages[step] += discount * GAE_LAMBDA * (1 - ended[step]) * advantages[step + 1]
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


def make_env(env_id: str) -> gym.Env[Any, Any]:
    env = gym.make(env_id)
    if isinstance(env.action_space, gym.spaces.Box):
        env = gym.wrappers.ClipAction(env)
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FlattenObservation(env))


def learn(model: nn.Module, optimizer: torch.optim.Optimizer, experience: list[Tensor]) -> None:
    for _ in range(PASSES):
        for indices in torch.randperm(len(experience[0])).chunk(MINIBATCHES):
            observations, actions, old_log_probs, advantages, targets = (
                column[indices] for column in experience
            )
            log_probs, values = model(observations, actions)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (log_probs - old_log_probs).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (nn.functional.mse_loss(values, targets) - gain.mean()).backward()
            optimizer.step()


def train(arguments: argparse.Namespace) -> float:
    """What each rank runs. Returns the last mean return, over all ranks."""
    with anyreduce.init(device=arguments.device, backend=arguments.backend) as group:
        torch.manual_seed(group.rank)  # Each rank plays games of its own.
        games = Games(arguments.env, group)
        agent = Agent(games.envs[0]).to(group.device)
        model = group.wrap(agent)  # Gives all ranks the same weights, and averages gradients.
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

        started = time.monotonic()
        for iteration in range(1, arguments.iterations + 1):
            learn(model, optimizer, games.play(agent, arguments.discount))
            own = games.to_tensor([sum(games.returns), len(games.returns)])
            total, episodes = group.all_reduce(own)
            mean_return, seconds = float(total / episodes), time.monotonic() - started
            if group.rank == 0:
                print(f"iteration {iteration:3}  mean return {mean_return:6.1f}  {seconds:4.0f} s")
            if arguments.target is not None and mean_return >= arguments.target:
                break
        return mean_return


def main() -> None:
    arguments = parse_arguments()
    try:
        mean_return, *_ = anyreduce.launch(train, arguments.ranks, args=(arguments,))
    except anyreduce.AnyReduceError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    if arguments.target is None:
        print(f"Trained. {arguments.env} has no target of its own: give one with --target.")
    elif mean_return >= arguments.target:
        print(f"Learned: the mean return reached {arguments.target:g}.")
    else:
        sys.exit(f"Did not reach a mean return of {arguments.target:g}.")


if __name__ == "__main__":
    main()
