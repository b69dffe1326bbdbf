"""DistributedDataParallel's behaviour, for one rank and for a torch without torch.distributed."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anyreduce._backends.base import Backend
from anyreduce._backends.descriptions import describe_dtype
from anyreduce._backends.objects import gather_objects
from anyreduce._ddp.coalesced import average_gradients, broadcast_all
from anyreduce._errors import BackendError, CollectiveError, OptionError
from anyreduce._options import refuse_unknown

_DDP_PARAMETERS = inspect.signature(nn.parallel.DistributedDataParallel).parameters
DDP_OPTIONS = tuple(_DDP_PARAMETERS)[1:]
# These tune DDP's speed, or allow what a Replica always allows.
_HARMLESS = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view", "static_graph")


class Replica(nn.Module):
    """A stand-in for DDP that averages all gradients once, at the end of each backward pass."""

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
        self._backend = backend if backend.world_size > 1 else None
        # The newer option replaces the older, and leaves the first broadcast alone.
        at_first = forward_sync_buffers is not None or broadcast_buffers in (None, True)
        self._broadcast_buffers = at_first if forward_sync_buffers is None else forward_sync_buffers
        self._buffers_may_differ = False
        self._armed = self._queued = False
        self._hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        if self._backend:
            _refuse_unsupported(ddp_options)
            refuse_sync_batch_norm(module)
            synchronize_state(module, backend, buffers=at_first)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients on this rank alone, for forward passes inside the block."""
        earlier, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = earlier

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._backend is None:
            return self.module(*args, **kwargs)
        if self._broadcast_buffers and self._buffers_may_differ:
            broadcast_all(self._backend, shared_buffers(self.module))
        output = self.module(*args, **kwargs)
        # As in DDP, so that one rank alone can go on to evaluate under no_grad().
        self._buffers_may_differ = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled():
            self.prepare_for_backward(output)
        return output

    def prepare_for_backward(self, output: object) -> None:
        """Have the backward pass from `output` end in an average, unless inside no_sync()."""
        self._armed, self._queued = self.require_backward_grad_sync, False
        if not self._armed:
            return
        # The outputs' hooks fire on a rank that used no parameter, and fire before the nested
        # passes of reentrant checkpointing. The parameters' fire for a loss made any other way.
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: self._queue_average())
        this = weakref.ref(self)  # The parameters outlive a wrapper that is thrown away.

        def on_gradient(_: Tensor) -> None:
            if (replica := this()) is not None and replica._armed:
                replica._queue_average()

        for parameter in self._trainable():
            if id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_post_accumulate_grad_hook(on_gradient)

    def _queue_average(self) -> None:
        if not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    def _average(self) -> None:
        assert self._backend
        self._armed = self._queued = False
        parameters = self._trainable()
        gradients = [parameter.grad for parameter in parameters]
        means = average_gradients(self._backend, parameters, gradients)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean

    def _trainable(self) -> list[Tensor]:
        parameters = _shared(self.module, self.module.named_parameters())
        return [parameter for parameter in parameters if parameter.requires_grad]


def synchronize_state(module: nn.Module, backend: Backend, buffers: bool = True) -> None:
    """Give every rank the parameters and buffers of rank 0."""
    state = _shared(module, module.named_parameters()) + (shared_buffers(module) if buffers else [])
    _require_same_model(state, backend)
    broadcast_all(backend, state)


def shared_buffers(module: nn.Module) -> list[Tensor]:
    return _shared(module, module.named_buffers())


def _shared(module: nn.Module, named: Iterator[tuple[str, Tensor]]) -> list[Tensor]:
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return [tensor for name, tensor in named if name not in ignored]


def _require_same_model(state: Sequence[Tensor], backend: Backend) -> None:
    layout = [f"{describe_dtype(tensor)} {list(tensor.shape)}" for tensor in state]
    first, *others = gather_objects(backend, layout)
    for rank, other in enumerate(others, start=1):
        pairs = itertools.zip_longest(first, other, fillvalue="missing")
        for position, (expected, found) in enumerate(pairs):
            if expected != found:
                raise CollectiveError(
                    f"The ranks have different models: tensor {position} is {expected} on rank 0, "
                    f"and {found} on rank {rank}.\nBuild the same model on every rank."
                )


def _refuse_unsupported(ddp_options: dict[str, Any]) -> None:
    for name, value in ddp_options.items():
        # LightningCLI passes every option, with its default.
        if name not in _HARMLESS and value != _DDP_PARAMETERS[name].default:
            raise OptionError(
                f"The DDP option {name!r} needs torch.distributed, which this torch was built "
                "without. Leave it out."
            )


def refuse_sync_batch_norm(module: nn.Module) -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise BackendError(
            "SyncBatchNorm needs torch.distributed, which this torch was built without, and would "
            "normalize each rank on its own.\nUse plain BatchNorm, or GroupNorm."
        )
