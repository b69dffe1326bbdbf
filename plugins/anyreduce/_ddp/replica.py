"""DistributedDataParallel's behaviour, for one rank and for a torch without torch.distributed."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from anyreduce._backends.interface import Backend
from anyreduce._ddp.averager import Averager
from anyreduce._ddp.state import refuse_sync_batch_norm, synchronize_state
from anyreduce._errors import OptionError
from anyreduce._options import refuse_unknown
from anyreduce._torch.autograd import positions
from anyreduce._torch.compiling import never_compiled

_DDP_PARAMETERS = inspect.signature(nn.parallel.DistributedDataParallel).parameters
DDP_OPTIONS = tuple(_DDP_PARAMETERS)[1:]
# These tune DDP's speed, or allow what a Replica always allows.
_HARMLESS = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "static_graph")

# Of the open groups of several ranks. A copy uses the last, as a copy of DDP does the default.
backends_for_copies: list[Backend] = []


@never_compiled("_before_forward", "_after_forward")
class Replica(nn.Module):
    """A stand-in for DDP that averages all gradients at the end of each backward pass."""

    def __init__(
        self,
        module: nn.Module,
        backend: Backend,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        **ddp_options: Any,
    ) -> None:
        super().__init__()
        refuse_unknown(ddp_options, DDP_OPTIONS, "DistributedDataParallel")
        self.module = module
        self.require_backward_grad_sync = True  # DDP's name, which libraries set.
        # The newer option replaces the older, and leaves the first broadcast alone.
        at_first = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        self._broadcast_buffers = at_first if forward_sync_buffers is None else forward_sync_buffers
        self._buffers_may_differ = False
        self._copied_at: int | None = None
        self._averager: Averager | None = None
        if backend.world_size > 1:
            _refuse_unsupported(ddp_options)
            refuse_sync_batch_norm(module)
            synchronize_state(module, backend, buffers=at_first)
            self._averager = Averager(module, backend)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_averager": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_copied_at": next(positions)})  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients on this rank alone, for forward passes inside the block."""
        earlier, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            with self._averager.interlude() if self._averager else contextlib.nullcontext():
                yield
        finally:
            self.require_backward_grad_sync = earlier

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._averager is None and (self._copied_at is None or not backends_for_copies):
            return self.module(*args, **kwargs)
        self._before_forward()
        output = self.module(*args, **kwargs)
        self._after_forward(output)
        return output

    def prepare_for_backward(self, output: object) -> None:
        """Have the backward passes that follow end in an average, unless inside no_sync()."""
        if self._averager and self.require_backward_grad_sync:
            self._averager.expect(output)
        elif self._averager:
            self._averager.expect_nothing()

    def _before_forward(self) -> None:
        if self._averager is None:  # A copy may have been loaded before init().
            refuse_sync_batch_norm(self.module)
            self._averager = Averager(self.module, backends_for_copies[-1], self._copied_at)
        if self._broadcast_buffers and self._buffers_may_differ:
            self._averager.broadcast_buffers()

    def _after_forward(self, output: object) -> None:
        # As in DDP, so that one rank alone can go on to evaluate under no_grad().
        self._buffers_may_differ = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            self.prepare_for_backward(output)


def _refuse_unsupported(ddp_options: dict[str, Any]) -> None:
    for name, value in ddp_options.items():
        # LightningCLI passes every option, with its default.
        if name not in _HARMLESS and value != _DDP_PARAMETERS[name].default:
            raise OptionError(
                f"The DDP option {name!r} needs torch.distributed, which this torch was built "
                "without. Leave it out."
            )
