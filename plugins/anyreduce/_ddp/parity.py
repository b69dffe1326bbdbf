"""The model that `anyreduce test` trains, and the check of its weights against one process."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from anyreduce._torch.private import has_context

STEPS, TIMEOUT = 4, 120.0
_INPUTS, _ROWS_PER_RANK = 16, 8
_WIDTH = 1100  # Over 4 MiB of gradients: backends move large messages in another way.
# Of how far training moves a tensor. TF32 stays well within it, and a rank's own gradient does not.
_TOLERANCE = 0.02

Weights = dict[str, Tensor]


class NotApplicable(Exception):
    """Raised where a framework has no way to use these devices."""


@dataclasses.dataclass(frozen=True)
class Trained:
    """One rank's weights, before and after training, and the GPUs that hold a context of its."""

    device_type: str
    before: Weights
    after: Weights
    gpus_opened: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module, before: Weights) -> "Trained":
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        opened = tuple(f"cuda:{gpu}" for gpu in gpus if has_context(gpu))
        return cls(next(model.parameters()).device.type, before, weights_of(model), opened)


def make_model() -> nn.Module:
    """Make the MLP. Each rank draws its own weights, so the first broadcast is checked too."""
    hidden = [nn.Linear(_INPUTS, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, 1))


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Make plain SGD, since Adam would hide a sum taken for a mean."""
    return torch.optim.SGD(model.parameters(), lr=0.002)


def whole_batch(ranks: int) -> Tensor:
    """Make all ranks' data. The last column, the target, grows so that their gradients differ."""
    rows, generator = ranks * _ROWS_PER_RANK, torch.Generator().manual_seed(0)
    inputs = torch.randn(rows, _INPUTS, generator=generator)
    return torch.cat([inputs, torch.linspace(0, 4, rows)[:, None]], dim=1)


def share(rank: int, ranks: int) -> Tensor:
    return whole_batch(ranks).chunk(ranks)[rank]


def loss(model: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:])


def train(model: nn.Module, batch: Tensor) -> None:
    optimizer = make_optimizer(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()


def weights_of(model: nn.Module) -> Weights:
    """Copy the weights to the host. Those that FSDP has sharded are gathered."""
    weights = {}
    for name, each in model.named_parameters():
        whole = each.full_tensor() if hasattr(each, "full_tensor") else each
        weights[name] = whole.detach().to("cpu", copy=True)
    return weights


def compare_with_one_process(ranks: Sequence[Trained]) -> tuple[float, str | None]:
    """Return the largest error against torch on the CPU, and a message if that is too large."""
    start = ranks[0].before
    (alone := make_model()).load_state_dict(start)
    train(alone, whole_batch(len(ranks)))
    errors = {
        (rank, name): (trained.after[name] - right).abs().max() / (right - start[name]).abs().max()
        for name, right in weights_of(alone).items()
        for rank, trained in enumerate(ranks)
    }
    error, (rank, name) = max(
        (float(e.nan_to_num(math.inf, math.inf)), at) for at, e in errors.items()
    )
    if error <= _TOLERANCE:
        return error, None
    alike = all(trained.after[name].equal(ranks[0].after[name]) for trained in ranks)
    return error, (
        f"The weights differ from one process's: {name!r} on rank {rank} is off by {error:.0%} of "
        f"how far training moves it. The ranks {'agree with' if alike else 'differ from'} each "
        "other.\nDo not train with this backend here. ANYREDUCE_BACKEND names another."
        if len(ranks) > 1
        else f"The weights differ from the CPU's: {name!r} is off by {error:.0%} of how far "
        "training moves it.\nSuspect the GPU, its driver or this build of torch."
    )
