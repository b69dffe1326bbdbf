"""The parameters and buffers that ranks share, and their broadcast and mean in one flat buffer."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from anyreduce._backends.interface import Backend, gather_objects
from anyreduce._errors import BackendError, CollectiveError
from anyreduce._tensors.descriptions import describe_dtype


def synchronize_state(module: nn.Module, backend: Backend, buffers: bool = True) -> None:
    """Give every rank the parameters and buffers of rank 0."""
    state = shared_parameters(module) | (shared_buffers(module) if buffers else {})
    _require_same_model(state, backend)
    broadcast_all(backend, list(state.values()))


def shared_parameters(module: nn.Module) -> dict[str, Tensor]:
    return _shared(module, module.named_parameters())


def shared_buffers(module: nn.Module) -> dict[str, Tensor]:
    return _shared(module, module.named_buffers())


def refuse_sync_batch_norm(module: nn.Module) -> None:
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise BackendError(
            "SyncBatchNorm needs torch.distributed, which this torch was built without, and would "
            "normalize each rank on its own.\nUse plain BatchNorm, or GroupNorm."
        )


def _shared(module: nn.Module, named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return {name: tensor for name, tensor in named if name not in ignored}


def _require_same_model(state: Mapping[str, Tensor], backend: Backend) -> None:
    layouts = {name: f"{describe_dtype(each)} {list(each.shape)}" for name, each in state.items()}
    first, *others = gather_objects(backend, layouts)
    for rank, other in enumerate(others, start=1):
        pairs = itertools.zip_longest(first.values(), other.values(), fillvalue="missing")
        if first.keys() == other.keys() and list(first) != list(other):
            # Such as layers that were made from a set. Their shapes may well agree.
            pairs = itertools.zip_longest(map(repr, first), map(repr, other), fillvalue="")
        for position, (expected, found) in enumerate(pairs):
            if expected != found:
                raise CollectiveError(
                    f"The ranks have different models: tensor {position} is {expected} on rank 0, "
                    f"and {found} on rank {rank}.\nBuild the same model on every rank."
                )


@torch.no_grad()
def broadcast_all(
    backend: Backend, tensors: Sequence[Tensor], contents: str = "", source: int = 0
) -> None:
    """Overwrite `tensors` with those of rank `source`."""
    for positions in _by_dtype(tensors):
        alike = [tensors[position] for position in positions]
        flat = _flatten(alike)
        backend.broadcast(flat, source, contents)
        if backend.rank != source:
            for tensor, values in zip(alike, _unflatten(flat, alike), strict=True):
                # Through .data, since autograd may hold a buffer from an earlier forward pass.
                tensor.data.copy_(values)


@torch.no_grad()
def average_gradients(
    backend: Backend,
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    contents: str,
) -> list[Tensor | None]:
    """Return the mean of each gradient over the ranks, as DDP defines it.

    A gradient that some ranks lack counts as zero there. One that all lack stays None, so that
    momentum and weight decay leave its parameter alone. The others are updated in place.

    `contents` says which parameters these are. Ranks raise unless they agree on it.
    """
    means = list(gradients)
    for positions in _by_dtype(parameters):
        own = [gradients[position] for position in positions]
        filled = [
            torch.zeros_like(parameters[position]) if gradient is None else gradient
            for position, gradient in zip(positions, own, strict=True)
        ]
        # Made on the device, and read only where one is missing: either would wait for the GPU.
        present = torch.ones(len(own), dtype=filled[0].dtype, device=filled[0].device)
        if missing := [i for i, gradient in enumerate(own) if gradient is None]:
            present[missing] = 0
        flat = _flatten([*filled, present])
        backend.all_reduce(flat, "mean", contents)
        *values, present = _unflatten(flat, [*filled, present])
        anywhere = present.tolist() if missing else [True] * len(own)
        for position, gradient, mean, used in zip(positions, filled, values, anywhere, strict=True):
            if used:
                means[position] = gradient.copy_(mean)
    return means


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    positions = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions[tensor.dtype].append(position)
    return list(positions.values())


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    for tensor in tensors:
        describe_dtype(tensor)  # Refuses a sparse one.
    return torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors])


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
