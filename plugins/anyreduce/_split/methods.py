"""The two methods that a split sets on each branch of a model: forward() and _apply().

Hooks would not do, since Lightning modules and PEFT call forward() directly.
"""

import contextlib
import copy
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from anyreduce._log import add_advice, note_once
from anyreduce._split import chunks
from anyreduce._split.call import Call, Site, this_thread
from anyreduce._split.layers import has_batch_norm, tensors_of
from anyreduce._split.measurement import Measurement
from anyreduce._split.pipeline import Pipeline
from anyreduce._split.planner import Planner
from anyreduce._split.reports import WHAT_TO_TRY
from anyreduce._split.structures import map_tensors, moved, tensors_in
from anyreduce._torch.autograd import is_in_backward
from anyreduce._torch.compiling import never_compiled


@dataclasses.dataclass
class Split:
    """What the branches of one model share."""

    first: torch.device
    chunks: int
    planner: Planner | None = None  # A copy of the model has none, and its layers never move.
    has_cut: bool = False

    def __deepcopy__(self, memo: object) -> "Split":
        if self.planner:
            self.planner.has_copies = True
        return Split(self.first, self.chunks)

    @contextlib.contextmanager
    def measuring(self, entry: Site, inputs: object) -> Iterator[Measurement | None]:
        """Wrap a call from outside the model."""
        outer = this_thread.call
        # The outer call's hooks are on, and those of a checkpoint may be above them.
        measurement, hooks = outer.measurement if outer else None, contextlib.ExitStack()
        is_own = not measurement
        if is_own and self.planner and not is_in_backward():
            measurement = self.planner.measurement_for(entry, tensors_in(inputs))
        try:
            with hooks:
                if measurement:
                    measurement.note_entry()
                if measurement and is_own:
                    hooks.enter_context(measurement.hooks())
                yield measurement
        except BaseException as error:
            if self.planner and measurement:
                self.planner.abandon_measurement()
            if type(error) is torch.cuda.OutOfMemoryError and not outer:
                add_advice(error, WHAT_TO_TRY)
            raise


class _Method:
    """Stands in for one module's method. A deep copy keeps the split, and a pickle does not."""

    name: ClassVar[str]

    def __init__(self, module: nn.Module, site: Site) -> None:
        self._module, self.site = weakref.ref(module), site  # Or `del model` would free no memory.
        found = getattr(module, self.name)
        is_of_class = inspect.ismethod(found) and self.name not in vars(module)
        self._earlier = None if is_of_class else found

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError(f"Keep a split model for as long as you use its {self.name}().")
        return module

    def install(self) -> None:
        vars(self.module)[self.name] = self

    def remove(self) -> None:
        del vars(self.module)[self.name]
        if self._earlier:
            vars(self.module)[self.name] = self._earlier

    def _stock(self) -> Any:
        module = self.module
        return self._earlier or MethodType(getattr(type(module), self.name), module)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (copy.copy, (self._earlier,)) if self._earlier else (getattr, (self.module, self.name))
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Method":
        twin = object.__new__(type(self))
        memo.setdefault(id(self.site), Site(self.site.card, self.site.own_card))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        twin._module = weakref.ref(copy.deepcopy(self.module, memo))
        return twin


@never_compiled("__call__")
class Forward(_Method):
    name = "forward"

    def __init__(self, module: nn.Module, site: Site, split: Split, has_successor: bool) -> None:
        super().__init__(module, site)
        self.split, self._has_successor = split, has_successor

    @property
    def __signature__(self) -> inspect.Signature:  # Transformers reads it.
        return inspect.signature(self._stock())

    def __getattr__(self, name: str) -> object:
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self._stock(), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = this_thread.call
        # A training_step() that loops over a list of layers wants no result back but the last.
        if call and (call.site or self._has_successor):
            return self._run(call, (args, kwargs))
        if not next(tensors_of(self.module), _NOTHING).is_cuda:  # As after model.cpu().
            return self._stock()(*args, **kwargs)
        if is_in_backward() and not this_thread.is_recomputing:  # Some other checkpointing.
            with (call := Call(self.split.first)).running():
                return self._run(call, (args, kwargs))
        return self._enter((args, kwargs))

    def _run(self, call: Call, inputs: Any) -> Any:
        args, kwargs = inputs
        return call.run(self.site, self._stock(), args, kwargs, self.module.training)

    def _enter(self, inputs: Any) -> Any:
        first, tensors = self.split.first, tensors_in(inputs)
        # Beside tensors on a GPU, one on the host may be meant to be there.
        if not any(each.is_cuda for each in tensors):
            inputs = map_tensors(lambda each: each.to(self.site.card or first), inputs)
        batch = chunks.Batch(inputs, 1 if self.site.card else self.split.chunks)
        with self.split.measuring(self.site, inputs) as measurement:
            if len(batch.sizes) > 1:
                kind = self.site, self.module.training, len(tensors), *inputs[1]
                output = self._run_chunks(batch, kind, measurement)
            else:
                with (call := Call(first, measurement)).running():
                    output = self._run(call, inputs)
        output = moved(output, first)
        if measurement:
            measurement.note_outputs(tensors_in(output))
        return output

    def _run_chunks(
        self, batch: chunks.Batch, kind: object, measurement: Measurement | None
    ) -> Any:
        first, pieces, outputs = self.split.first, list[chunks.Chunk](), list[object]()
        is_proven = kind in this_thread.proven_calls
        is_open = not (is_proven or batch.is_uneven)
        buffers, self.split.has_cut = _stamps_of_buffers(self.module, first), True
        with contextlib.ExitStack() as afterwards:
            if measurement:
                afterwards.enter_context(chunks.refusing_kept_losses(self.module))
            for piece in batch.chunks(is_proven=is_proven):
                afterwards.callback((pipeline := Pipeline(first)).finish)
                with (call := Call(first, measurement, pipeline, piece.losses)).running():
                    outputs.append(self._run(call, piece.inputs))
                if is_open and not pieces and chunks.is_doubtful(outputs[0], piece):
                    batch.make_uneven(fewest_rows=2 if has_batch_norm(self.module) else 1)
                pieces.append(piece)
                if pipeline.has_returned and buffers != _stamps_of_buffers(self.module, first):
                    pipeline.finish()  # The next chunk may write what this one has yet to read.
        with Call(first).running():
            output = chunks.join(outputs, pieces)
        if batch.is_uneven:
            this_thread.proven_calls |= {kind}
        return output


def _stamps_of_buffers(module: nn.Module, card: torch.device) -> list[object]:
    """Return what changes when a buffer on that card is replaced, or written to."""
    buffers = (each for each in module.buffers() if each.device == card)
    return [(id(each), each.is_inference() or each._version) for each in buffers]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What _apply() does to each tensor, given the card of the module that has it."""

    convert: Callable[[Tensor, torch.device], Tensor]
    card: torch.device

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.convert(tensor, self.card)


class Apply(_Method):
    """Beneath to(), cuda() and half(). A tensor may go to the host, but to no other card."""

    name = "_apply"

    def __call__(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        def keeping_cards(tensor: Tensor, card: torch.device) -> Tensor:
            home = tensor.device if tensor.is_cuda else card
            with torch.cuda.device(home):
                result: Tensor = fn(tensor)
            if result.is_cuda and result.device != home:
                note_once(f"a split model stays split, and does not move to {result.device}.")
            return result.to(home) if result.is_cuda else result

        convert = fn.convert if isinstance(fn, Conversion) else keeping_cards
        self.site.local_calls.clear()
        return self._stock()(Conversion(convert, self.site.own_card), *args, **kwargs)


_NOTHING = torch.empty(0, device="cpu")
