"""The work that is timed. Every timed result is checked, outside the time."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyreduce._cli.bench.results import Timing
from anyreduce._group import Group

_MOST_BYTES = 16 << 20
_SUM_TOLERANCE = 1e-4
# Of a tensor's largest gradient. The order of the sums differs, and TF32 may be on.
_GRADIENT_TOLERANCE = 0.01


def seconds_of(work: Callable[[], object], *devices: torch.device) -> float:
    _finish(devices)
    started = time.perf_counter()
    work()
    _finish(devices)
    return time.perf_counter() - started


def across_ranks(own: Timing, group: Group) -> Timing:
    """Return the time of the slowest rank, and the wrong values of all."""
    # As integers: some devices have no float64, and a faulty backend may spoil only floats.
    table = group.all_gather(torch.tensor([int(own.seconds * 1e9), own.wrong_values]))
    return Timing(int(table[:, 0].max()) / 1e9, int(table[:, 1].sum()))


class AllReduceWorkload:
    """All-reduces of float32. Each works on the result of the last, so no wrong value is lost."""

    def __init__(self, nbytes: int, group: Group) -> None:
        self._group = group
        before_overflow = int(100 / math.log2(group.world_size))
        self.calls = max(min(_MOST_BYTES // nbytes, before_overflow), 1)
        pattern = torch.arange(nbytes // 4, dtype=torch.int32) % 251 + 1
        self._pattern = pattern.float().to(group.device)
        self._tensor = torch.empty_like(self._pattern)

    def time(self, all_reduce: Callable[[Tensor], object], growth: float | None = None) -> Timing:
        """Time one call. For other work than a sum, `growth` is what all calls multiply by."""

        def reduce_again_and_again() -> None:
            for _ in range(self.calls):
                all_reduce(self._tensor)

        group, ranks = self._group, self._group.world_size
        torch.mul(self._pattern, group.rank + 1, out=self._tensor)
        group.barrier()
        seconds = seconds_of(reduce_again_and_again, group.device) / self.calls
        group.barrier()  # Or the check would take a core from a rank that is still timed.
        factor = growth * (group.rank + 1) if growth else (ranks + 1) / 2 * ranks**self.calls
        errors = self._tensor.div_(self._pattern).div_(factor).sub_(1)
        return Timing(seconds, _count_beyond(errors, _SUM_TOLERANCE))


class Training:
    """An MLP and one batch, the same on every rank."""

    def __init__(self, widths: Sequence[int], batch: int, device: torch.device) -> None:
        torch.manual_seed(0)
        layers = ([nn.Linear(*pair), nn.Tanh()] for pair in itertools.pairwise(widths))
        self.model = nn.Sequential(*itertools.chain(*layers))[:-1].to(device)
        self.inputs = torch.randn(batch, widths[0]).to(device)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())

    def share(self, group: Group) -> Tensor:
        return self.inputs.chunk(group.world_size)[group.rank]

    def gradients(self, inputs: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(_loss(self.model, inputs), list(self.model.parameters()))


class StepWorkload:
    """Training steps: on the whole batch or, in a `group`, on this rank's share of it."""

    def __init__(
        self,
        training: Training,
        group: Group | None = None,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        """With `wrap`, the gradients are checked against those of the whole batch."""
        self._inputs = training.share(group) if group else training.inputs
        self._expected = training.gradients(training.inputs if wrap else self._inputs)
        self._barrier = group.barrier if group else lambda: None
        self._model = copy.deepcopy(training.model)
        self._wrapped = wrap(self._model) if wrap else self._model
        # It does the work of a step and changes nothing, so every step has the same answer.
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.0)

    def time(self) -> Timing:
        self._barrier()
        devices = {parameter.device for parameter in self._model.parameters()}
        seconds = seconds_of(self._step, *devices)
        self._barrier()
        found = (parameter.grad for parameter in self._model.parameters())
        return Timing(seconds, sum(map(_count_wrong, found, self._expected)))

    def _step(self) -> None:
        self._optimizer.zero_grad()
        _loss(self._wrapped, self._inputs).backward()
        self._optimizer.step()


def wrap_without_overlap(group: Group, model: nn.Module, **options: Any) -> nn.Module:
    """Return DDP with its overlap switched off, to compare with. It needs torch.distributed."""

    def average_at_once(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        dist.all_reduce(mean := bucket.buffer().div_(dist.get_world_size()))
        future = torch.futures.Future[Tensor]()
        future.set_result(mean)
        return future

    wrapped: Any = group.wrap(model, **options)
    wrapped.register_comm_hook(None, average_at_once)
    return wrapped  # type: ignore[no-any-return]


def _loss(model: nn.Module, inputs: Tensor) -> Tensor:
    outputs: Tensor = model(inputs)
    return (outputs - 1).square().mean()


def _count_wrong(found: Tensor | None, expected: Tensor) -> int:
    if found is None:
        return expected.numel()
    errors = found.to(expected.device) - expected
    return _count_beyond(errors, _GRADIENT_TOLERANCE * float(expected.abs().max()))


def _count_beyond(errors: Tensor, tolerance: float) -> int:
    """Count the errors that exceed `tolerance`, or are NaN."""
    if errors.abs_().max() <= tolerance:
        return 0
    return errors.numel() - int((errors <= tolerance).count_nonzero())


def _finish(devices: Sequence[torch.device]) -> None:
    for device in devices:
        if device.type == "mps":
            torch.mps.synchronize()
        elif device.type != "cpu":
            getattr(torch, device.type).synchronize(device)
