"""Converts tensors to the dtypes, and the bytes, that NCCL and Gloo can move."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyreduce._tensors.arithmetic import accumulator, divide

HOST = torch.device("cpu")
_LOGICAL = {"sum": "max", "product": "min"}


def reduced(
    tensor: Tensor,
    op: str,
    device: torch.device,
    world_size: int,
    all_reduce: Callable[[Tensor, "dist.ReduceOp"], None],
) -> Tensor:
    """Return `tensor` reduced on `device`, by a dtype and an op that both libraries have."""
    dtype = accumulator(tensor.dtype, op)
    if dtype == torch.bool:
        dtype, op = torch.uint8, _LOGICAL.get(op, op)
    elif dtype == torch.int16:
        dtype = torch.int32
    fits = (tensor.dtype, tensor.device) == (dtype, device) and tensor.is_contiguous()
    special = tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    total = tensor if fits and not special else empty(tensor.shape, dtype, device).copy_(tensor)
    if total.numel():
        all_reduce(
            torch.view_as_real(total) if total.is_complex() else total,
            getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper()),
        )
    if op == "mean":
        divide(total, world_size)
    return total


@torch.inference_mode(False)  # In older torch, Gloo's threads may not write to such tensors.
def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def empty_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    return empty([tensor.nbytes], torch.uint8, device)


def to_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on `device` as bytes, which can be moved whatever the dtype."""
    data = empty_bytes(tensor, device)
    data.view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return data


def from_bytes(tensor: Tensor, data: Tensor) -> None:
    if tensor.numel():
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape))
