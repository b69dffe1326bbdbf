"""Cuts a batch into chunks, and joins the chunks' outputs."""

import contextlib
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from anyreduce._errors import OptionError
from anyreduce._log import note_once
from anyreduce._split.losses import CannotJoin, Losses, evaluate, may_lack_rows
from anyreduce._split.structures import map_tensors, members_of, tensors_in, with_members

_PLAIN = type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, slice


class Chunk(NamedTuple):
    rows: int
    inputs: Any
    losses: Losses


class Batch:
    """The inputs of one call. Each tensor that is as long as the first is cut."""

    def __init__(self, inputs: Any, count: int) -> None:
        self._inputs, self._shared = inputs, list[object]()
        self._rows = rows = next((len(each) for each in tensors_in(inputs) if _is_data(each)), 0)
        count = min(count, rows)
        args, kwargs = inputs
        if count > 1 and (found := _find_obstacle([*args, *kwargs.values()], rows, self._shared)):
            note_once(f"a call is not cut into chunks, since its inputs hold {found}.")
            count = 1
        self.sizes = [rows // count + (number < rows % count) for number in range(count)]

    def chunks(self, *, is_proven: bool) -> Iterator[Chunk]:
        start = 0
        for rows in self.sizes:
            cut = functools.cache(functools.partial(self._cut, start, rows))
            losses = Losses(rows, self._shared, is_proven=is_proven)
            yield Chunk(rows, map_tensors(cut, self._inputs), losses)
            start += rows

    @property
    def is_uneven(self) -> bool:
        return len(set(self.sizes)) > 1

    def make_uneven(self, fewest_rows: int) -> None:
        """After the first chunk, cut the rest so that what depends on a chunk's size shows."""
        rows = self.sizes[0]
        if len(self.sizes) > 2:
            self.sizes[-2:] = [2 * rows]
        elif rows >= 2 * fewest_rows:
            self.sizes[1:] = rows - fewest_rows, fewest_rows

    def _cut(self, start: int, rows: int, tensor: Tensor) -> Tensor:
        has_rows = _is_data(tensor) and len(tensor) == self._rows
        return tensor.narrow(0, start, rows) if has_rows else tensor


def is_doubtful(output: object, chunk: Chunk) -> bool:
    """Whether chunks of one size might be joined wrongly, and with no error."""
    tensors = (each for each in tensors_in(output) if each.dim())
    return chunk.losses.is_doubtful or any(may_lack_rows(each, chunk.rows) for each in tensors)


@contextlib.contextmanager
def refusing_kept_losses(model: nn.Module) -> Iterator[None]:
    """A loss that a module leaves in an attribute would be the last chunk's alone."""

    def kept() -> dict[str, Tensor]:
        return {
            f"{path}.{name}".lstrip("."): value
            for path, module in model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn and not value.dim()
        }

    before = kept()
    yield
    for name, value in kept().items():
        if value is not before.get(name):
            raise _refusal(f"attribute {name}", "keeps a loss, of the last chunk only")


def join(outputs: Sequence[Any], chunks: Sequence[Chunk], path: str = "output") -> Any:
    """Return the whole batch's output, or raise. Each tensor stays on its card."""
    first = outputs[0]
    if all(each is first for each in outputs):
        return first
    if any(type(each) is not type(first) for each in outputs):
        raise _refusal(path, "is of another type for each chunk")
    if isinstance(first, Tensor):
        return _join_tensors(outputs, chunks, path)
    # Any object is taken apart here, such as the cache that a language model returns unasked.
    members = [members_of(each) or _attributes_of(each) for each in outputs]
    if not members[0] and all(each == first for each in outputs):
        return first
    if not members[0] or any(each.keys() != members[0].keys() for each in members):
        raise _refusal(path, "differs between chunks, and is no tensor")
    joined = {
        key: join([each[key] for each in members], chunks, f"{path}[{key!r}]") for key in members[0]
    }
    return with_members(first, joined)


def _join_tensors(pieces: Sequence[Tensor], chunks: Sequence[Chunk], path: str) -> Any:
    pairs = list(zip(pieces, chunks, strict=True))
    formulas = [chunk.losses.formula_of(piece) for piece, chunk in pairs]
    if any(formulas) or not pieces[0].dim():
        try:
            return evaluate(
                [formula or piece for formula, piece in zip(formulas, pieces, strict=True)]
            )
        except CannotJoin:
            raise _refusal(
                path,
                "is one number for a chunk, and it is not known how such numbers add up. Those "
                "from a mean over rows, as in torch's loss functions, or from a ratio of two sums "
                "over rows can be joined",
            ) from None
    per_row = {(len(piece) / chunk.rows, piece.shape[1:]) for piece, chunk in pairs}
    if len(per_row) > 1 or len(pieces[0]) % chunks[0].rows:
        shape, rows = list(pieces[0].shape), chunks[0].rows
        raise _refusal(path, f"has the shape {shape} for a chunk of {rows} rows")
    return torch.cat(list(pieces))


def _is_data(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and not isinstance(tensor, nn.Parameter)


def _find_obstacle(values: Sequence[object], rows: int, shared: list[object]) -> str | None:
    """Describe the first value that may hold rows which we cannot cut, and collect the others."""
    for value in values:
        members = None if isinstance(value, PackedSequence) else members_of(value)
        if isinstance(value, (Tensor, *_PLAIN)) or callable(value):
            shared.append(value)
        elif members is None:
            return f"a {type(value).__name__}"
        elif isinstance(value, list | tuple) and _may_be_samples(value, rows):
            return "a list that may have an item for each row"
        elif obstacle := _find_obstacle(list(members.values()), rows, shared):
            return obstacle
    return None


def _may_be_samples(items: Sequence[object], rows: int) -> bool:
    if not items or not all(isinstance(each, Tensor) for each in items):
        return len(items) == rows
    return len(items) == rows or (isinstance(items, list) and len({i.shape[:1] for i in items}) > 1)


def _attributes_of(value: object) -> dict[str, Any]:
    is_data = not (callable(value) or isinstance(value, (nn.Module, *_PLAIN)))
    return getattr(value, "__dict__", {}) if is_data else {}


def _refusal(path: str, problem: str) -> OptionError:
    return OptionError(
        f"The chunks' results cannot be joined: the model's {path} {problem}.\n"
        "Have the model return tensors with a row for each input row, and compute the loss from "
        "those. Or use chunks=1."
    )
