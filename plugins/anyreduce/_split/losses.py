"""Joins a loss that a model has computed for each chunk into the whole batch's.

A mean over chunks is wrong where they differ in rows or in labelled tokens, and for a sum. So each
chunk records its reductions, and the arithmetic that follows them. To join, we combine the
reductions by their counts, and repeat that arithmetic once.
"""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anyreduce._split.operators import map_operands, operands_of

_BY_LABEL = frozenset({"cross_entropy", "nll_loss"})
_BY_ELEMENT = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"}
    | {"binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss"}
    | {"soft_margin_loss", "cosine_embedding_loss", "margin_ranking_loss", "triplet_margin_loss"}
)
_CONSTANTS = frozenset({"zeros", "tensor"})
_SCALING = "mul", "div", "tensor"


class CannotJoin(Exception):
    pass


class _Growth(enum.IntEnum):
    """How a value grows with the batch."""

    NONE = 0
    SUM = 1  # As a sum of labelled tokens' losses does.
    UNKNOWN = 2  # Another sum may be over weights. It is joined only in a ratio to a second one.


@dataclasses.dataclass(frozen=True)
class _Reduced:
    value: Tensor
    count: Any  # Of its terms: a number, or a tensor if only labelled ones count.
    growth: _Growth = _Growth.NONE
    rows: int = 0  # The chunk's, in a call that is to show whether its terms belong to rows.


@dataclasses.dataclass(frozen=True)
class _Computed:
    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    growth: _Growth


class Losses:
    """The formulas of one chunk's results.

    Attributes:
        is_doubtful: Whether one may be joined wrongly unless the chunks differ in size. A factor
            may have come from the chunk's size, or a reduction may be over something with no rows.
    """

    def __init__(self, rows: int, shared: Sequence[object], *, is_proven: bool) -> None:
        """`shared` has the inputs that every chunk gets whole."""
        self.is_doubtful, self._rows, self._is_proven = False, rows, is_proven
        self._shared = {each for each in shared if isinstance(each, Tensor | Real)}
        self._formulas: dict[Tensor, _Reduced | _Computed] = {}

    def formula_of(self, tensor: Tensor) -> _Reduced | _Computed | None:
        formula = self._formulas.get(tensor)
        return None if formula and formula.growth is _Growth.UNKNOWN else formula

    def note(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Tensor) -> bool:
        """Record an operator that has run. Return whether it has reduced rows to one number."""
        name, operands = getattr(function, "__name__", ""), operands_of(args, kwargs)
        if result.dim() and not any(each in self._formulas for each in operands):
            return False
        formula: _Reduced | _Computed | None = None
        if all(map(self._is_known, operands)) and (operands or name in _CONSTANTS):
            formula = self._computed(name, function, args, kwargs)
        elif not result.dim() and name in ("mean", "sum"):
            growth = _Growth.UNKNOWN if name == "sum" else _Growth.NONE
            formula = _Reduced(result.clone(), operands[0].numel(), growth)
        elif not result.dim() and function is getattr(functional, name, None):
            formula = _reduced(name, function, args, kwargs, result)
        if isinstance(formula, _Reduced) and isinstance(formula.count, int) and not self._is_proven:
            formula = dataclasses.replace(formula, rows=self._rows)
            self.is_doubtful |= bool(formula.growth) or may_lack_rows(operands[0], self._rows)
        if formula:
            self._formulas[result] = formula
        else:
            self._formulas.pop(result, None)  # It has been changed in place.
        return isinstance(formula, _Reduced)

    def _is_known(self, tensor: Tensor) -> bool:
        """Any other single number must turn out to be the same tensor for every chunk."""
        is_whole = tensor in self._shared or isinstance(tensor, nn.Parameter)
        return is_whole or tensor in self._formulas or not tensor.dim()

    def _computed(self, name: str, function: Any, args: Any, kwargs: Any) -> _Computed | None:
        def named(value: object) -> Any:
            return map_operands(lambda each: self._formulas.get(each, each), value)

        formulas = map(self._formulas.get, operands_of(args, kwargs))
        growths = [each.growth if each else _Growth.NONE for each in formulas]
        is_ratio = "div" in name and len(growths) == 2 and all(growths)
        growth = _Growth.NONE if is_ratio else max(growths, default=_Growth.NONE)
        scales = any(part in name for part in _SCALING)
        factors = {each for each in args if scales and isinstance(each, Real)}
        # A sum over len(rows) would be joined wrongly, and chunks of one row cannot show that.
        if factors - self._shared and growth is _Growth.SUM:
            growth = _Growth.UNKNOWN
        self.is_doubtful |= bool(factors)
        if name in ("rand_like", "randn_like", "dropout"):
            return None
        return _Computed(function, named(args), {k: named(v) for k, v in kwargs.items()}, growth)


def may_lack_rows(tensor: Tensor, rows: int) -> bool:
    """Whether its shape leaves in doubt that its first dimension is the chunk's."""
    return tensor.dim() == 1 or tensor.shape[:1] != (rows,) or rows in tensor.shape[1:]


def evaluate(formulas: Sequence[Any]) -> Any:
    """Return the whole batch's value, from each chunk's formula or argument."""
    first = formulas[0]
    if any(type(each) is not type(first) for each in formulas):
        raise CannotJoin
    if isinstance(first, _Reduced):
        return _combined(formulas)
    if isinstance(first, _Computed):
        forms = [(each.function, len(each.args), list(each.kwargs)) for each in formulas]
        if forms.count(forms[0]) < len(forms):
            raise CannotJoin
        kwargs = {key: evaluate([each.kwargs[key] for each in formulas]) for key in first.kwargs}
        return first.function(*evaluate([each.args for each in formulas]), **kwargs)
    if type(first) in (tuple, list) and all(len(each) == len(first) for each in formulas):
        return type(first)(map(evaluate, zip(*formulas, strict=True)))
    if any(e is not first and (isinstance(e, Tensor) or e != first) for e in formulas):
        raise CannotJoin
    return first


def _combined(parts: Sequence[_Reduced]) -> Tensor:
    values = torch.stack([part.value for part in parts])
    # Terms that belong to rows are more in a larger chunk. Others must be the same for each.
    if parts[0].rows and len({part.count for part in parts}) == 1:
        is_uneven = len({part.rows for part in parts}) > 1
        if parts[0].growth or (is_uneven and not values.eq(values[0]).all()):
            raise CannotJoin
    if parts[0].growth:
        return values.sum().to(values.dtype)
    wide = torch.promote_types(values.dtype, torch.float32)
    counts = torch.stack([values.new_zeros((), dtype=wide) + part.count for part in parts])
    # A chunk with no labels has a mean of NaN.
    return ((values.where(counts != 0, 0) * counts).sum() / counts.sum()).to(values.dtype)


def _reduced(name: str, function: Any, args: Any, kwargs: Any, result: Tensor) -> _Reduced | None:
    if name not in _BY_LABEL | _BY_ELEMENT:
        return None
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    reduction, weight = given.get("reduction", "mean"), given.get("weight")
    scores = operands_of(args, kwargs)[0]
    if given.get("size_average") is not None or given.get("reduce") is not None:
        return None
    if reduction == "sum":
        how = (None, _Growth.SUM) if name in _BY_LABEL else (scores.numel(), _Growth.UNKNOWN)
        return _Reduced(result.clone(), *how)
    if name in _BY_ELEMENT or given["target"].is_floating_point():
        divides_by_weight = weight is not None and "entropy" not in name
        return None if divides_by_weight else _Reduced(result.clone(), scores.numel())
    labels = given["target"]
    counted = labels != given.get("ignore_index", -100)
    terms = counted if weight is None else weight.to(labels.device)[labels * counted] * counted
    return _Reduced(result.clone(), terms.sum())
