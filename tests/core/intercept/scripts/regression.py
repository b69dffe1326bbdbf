"""The task that the scripts here train on. None of them knows of anyreduce."""

import torch
from torch import nn

STEPS, RATE = 4, 0.1


def make_model(seed):
    """Ranks give different seeds, so the initial broadcast matters."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def samples():
    return torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loss_on(model, batch):
    return nn.functional.mse_loss(model(batch[:, :3]), batch[:, 3:])


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_on(model, batch).backward()
        optimizer.step()


def save(model, rank, **facts):
    parameters = list(model.parameters())
    weights = nn.utils.parameters_to_vector(parameters).detach().cpu()
    torch.save(
        {"weights": weights, "device": str(parameters[0].device), **facts}, f"rank-{rank}.pt"
    )
