"""torch.distributed's collectives, for one process. Arguments have stock's names and order."""

import enum
import inspect
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from anyreduce._errors import OptionError
from anyreduce._intercept.no_distributed.groups import require_group, require_rank_0

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]


class Work:
    """The handle of a collective that has finished."""

    def __init__(self, tensors: "Sequence[Tensor]") -> None:
        self._tensors = list(tensors)

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> "list[Tensor]":
        return self._tensors

    def get_future(self) -> Any:
        import torch

        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


def _keep(*tensors: "Tensor") -> "Sequence[Tensor]":
    return tensors


def _copy(output: "Tensor", tensor: "Tensor") -> "Sequence[Tensor]":
    if output.numel() != tensor.numel() or output.dtype != tensor.dtype:
        raise OptionError(
            f"In a group of 1, the output must match the input, and they are {output.dtype} "
            f"{list(output.shape)} and {tensor.dtype} {list(tensor.shape)}."
        )
    output.data.copy_(tensor.detach().reshape(output.shape))
    return [output]


def _copy_only(output: "Tensor", inputs: "Sequence[Tensor]") -> "Sequence[Tensor]":
    return _copy(output, _only(inputs))


def _copy_object(outputs: list[Any], value: object) -> Sequence[Any]:
    outputs[0] = pickle.loads(pickle.dumps(value))  # Callers count on getting a copy.
    return []


def _only(values: Sequence[T]) -> T:
    if len(values) != 1:
        raise OptionError(f"A group of 1 takes a list of 1, and this has {len(values)}.")
    return values[0]


def _collective(move: Callable[..., Sequence[Any]], data: str, rest: str) -> Callable[..., Any]:
    """Make a collective that calls `move` with its `data`. Both strings list parameters."""
    optional = [*rest.split(), "group_src", "group_dst", "weights_only"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(name, kind) for name in data.split()]
        + [inspect.Parameter(name, kind, default=None) for name in optional]
    )

    def collective(*args: Any, **kwargs: Any) -> Work | None:
        call = signature.bind(*args, **kwargs).arguments
        require_group(call.get("group"))
        for root in ("src", "dst", "group_src", "group_dst"):
            require_rank_0(call.get(root))
        written = move(*(call[name] for name in data.split()))
        return Work(written) if call.get("async_op") else None

    return collective


NAMES: dict[str, object] = {
    "ReduceOp": ReduceOp,
    "reduce_op": ReduceOp,
    "Work": Work,
    "barrier": _collective(_keep, "", "group async_op device_ids timeout"),
    "monitored_barrier": _collective(_keep, "", "group timeout wait_all_ranks"),
    "all_reduce": _collective(_keep, "tensor", "op group async_op"),
    "all_reduce_coalesced": _collective(list, "tensors", "op group async_op"),
    "reduce": _collective(_keep, "tensor", "dst op group async_op"),
    "broadcast": _collective(_keep, "tensor", "src group async_op"),
    "all_gather": _collective(
        lambda outputs, tensor: _copy(_only(outputs), tensor),
        "tensor_list tensor",
        "group async_op",
    ),
    **dict.fromkeys(
        ("all_gather_single", "all_gather_into_tensor", "_all_gather_base"),
        _collective(_copy, "output_tensor input_tensor", "group async_op"),
    ),
    "gather": _collective(
        lambda tensor, outputs: _copy(_only(outputs), tensor),
        "tensor gather_list",
        "dst group async_op",
    ),
    "scatter": _collective(_copy_only, "tensor scatter_list", "src group async_op"),
    "reduce_scatter": _collective(_copy_only, "output input_list", "op group async_op"),
    **dict.fromkeys(
        ("reduce_scatter_single", "reduce_scatter_tensor", "_reduce_scatter_base"),
        _collective(_copy, "output input", "op group async_op"),
    ),
    "all_to_all": _collective(
        lambda outputs, inputs: _copy_only(_only(outputs), inputs),
        "output_tensor_list input_tensor_list",
        "group async_op",
    ),
    "all_to_all_single": _collective(
        _copy, "output input", "output_split_sizes input_split_sizes group async_op"
    ),
    "broadcast_object_list": _collective(_keep, "object_list", "src group device"),
    "all_gather_object": _collective(_copy_object, "object_list obj", "group"),
    "gather_object": _collective(
        lambda value, outputs: _copy_object(outputs, value), "obj object_gather_list", "dst group"
    ),
    "scatter_object_list": _collective(
        lambda outputs, inputs: _copy_object(outputs, _only(inputs)),
        "scatter_object_output_list scatter_object_input_list",
        "src group",
    ),
}
