"""What each reduction means for each dtype. Every backend follows it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anyreduce._errors import OptionError

OPS = ("sum", "mean", "min", "max", "product")
_INTEGER_OPS = (*OPS, "band", "bor", "bxor")  # The bitwise ones come from torch.distributed only.

_OPS_BY_DTYPE = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), OPS),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), _INTEGER_OPS),
    **dict.fromkeys((torch.complex64, torch.complex128), ("sum", "mean")),
    torch.bool: tuple(op for op in _INTEGER_OPS if op != "mean"),
}

_KERNELS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}

# torch shares out a longer operation among its threads. That can take milliseconds where the ranks'
# threads compete for cores, and a chunk's sum takes microseconds.
_ONE_THREAD = 1 << 15


def require_reducible(dtype: torch.dtype, op: str) -> None:
    if op not in _OPS_BY_DTYPE.get(dtype, ()):
        raise OptionError(
            f'op="{op}" is not defined for {dtype} tensors. Convert the tensor, or use another op.'
        )


def accumulator(dtype: torch.dtype, op: str) -> torch.dtype:
    """Return the dtype to sum in, so that a result that fits is not lost on the way."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        return torch.int64
    return dtype


def divide(total: Tensor, ranks: int) -> None:
    """Turn a sum into a mean, in place. Integers round toward zero, as under NCCL."""
    exact = total.is_floating_point() or total.is_complex()
    total.div_(ranks, rounding_mode=None if exact else "trunc")


def combine(parts: Sequence[Tensor], op: str, out: Tensor, ranks: int | None = None) -> None:
    """Reduce `parts` into `out`, always in the order given.

    A mean is over `ranks`, where the parts are themselves sums, and 1 leaves it a sum.
    """
    if out.numel() > _ONE_THREAD and out.is_cpu and torch.get_num_threads() > 1:
        tensors = (out, *parts)
        if all(tensor.is_contiguous() for tensor in tensors):
            pieces = (tensor.view(-1).split(_ONE_THREAD) for tensor in tensors)
            for piece, *its_parts in zip(*pieces, strict=True):
                combine(its_parts, op, piece, ranks)
            return
    wide = accumulator(out.dtype, op)
    total = out if wide == out.dtype else torch.empty_like(out, dtype=wide)
    so_far = parts[0] if parts[0].dtype == wide else parts[0].to(wide)
    for part in parts[1:]:
        so_far = _KERNELS[op](so_far, part, out=total)
    ranks = ranks or len(parts)
    if op == "mean" and ranks > 1:
        divide(total, ranks)
    if so_far is not out:
        out.copy_(so_far)
