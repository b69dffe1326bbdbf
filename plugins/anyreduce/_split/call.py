"""Runs a model's own code over several cards.

A layer's arguments are moved to its card, and the layer then runs with none of our code. Only the
code between layers runs under a TorchFunctionMode, which gathers each operator's operands.
"""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from anyreduce._split.copies import Copies, Version
from anyreduce._split.layers import Layer
from anyreduce._split.losses import Losses
from anyreduce._split.measurement import Measurement
from anyreduce._split.operators import CONVERSIONS, card_for, map_operands, operands_of, written_by
from anyreduce._split.pipeline import Pipeline
from anyreduce._split.structures import tensors_in


class _Thread(threading.local):
    call: "Call | None" = None
    is_recomputing = False
    # The kinds of call that have been joined from chunks of unlike sizes.
    proven_calls = frozenset[object]()


this_thread = _Thread()
_replacements = 0


@functools.cache
def notice_replaced_tensors() -> None:
    """Watch the layers again once any module is given a tensor on another card than its last."""

    def notice(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        global _replacements
        earlier = getattr(module, name, None)
        if tensor is not None and tensor.is_cuda:
            _replacements += not isinstance(earlier, Tensor) or earlier.device != tensor.device

    nn.modules.module.register_module_buffer_registration_hook(notice)
    nn.modules.module.register_module_parameter_registration_hook(notice)


@dataclasses.dataclass(eq=False)
class Site:
    """Where a module runs."""

    card: torch.device | None  # None if it has layers on several.
    own_card: torch.device  # Of the tensors that belong to none of its children.
    layer: Layer | None = None
    # The kinds of call in which it has used nothing from another card, and `_replacements` then.
    local_calls: dict[object, int] = dataclasses.field(default_factory=dict)


class Call(TorchFunctionMode):
    """One call of a split model from outside, or one chunk of such a call."""

    def __init__(
        self,
        first: torch.device,
        measurement: Measurement | None = None,
        pipeline: Pipeline | None = None,
        losses: Losses | None = None,
    ) -> None:
        self.site: Site | None = None  # Of the innermost module that is running.
        self.measurement = measurement
        self._pipeline, self._losses, self._copies = pipeline, losses, Copies(pipeline)
        self._latest = first  # The card of the last layer to run.
        self._is_on, self._interventions = True, 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer = this_thread.call
        with contextlib.ExitStack() as stack:
            if outer:
                stack.callback(outer._switch, outer._switch(False))
            stack.callback(setattr, this_thread, "call", outer)
            if self._pipeline:
                stack.enter_context(self._pipeline.running())
            stack.enter_context(torch.cuda.device((self.site and self.site.card) or self._latest))
            this_thread.call = self
            is_on, self._is_on = self._is_on, False
            self._switch(is_on)
            stack.callback(self._switch, False)
            yield

    def snapshot(self) -> "Call":
        """Return a call that goes on from this point as this one does. It holds no graph."""
        pipeline = copy.copy(self._pipeline)
        twin = Call(self._latest, pipeline=pipeline)
        twin.site, twin._is_on = self.site, self._is_on
        twin._copies = Copies(pipeline, self._copies)
        return twin

    def run(
        self, site: Site, forward: Callable[..., Any], args: Any, kwargs: Any, training: bool
    ) -> Any:
        """Call a module's own forward()."""
        outer, card = self.site, site.card
        if self.measurement and site.layer:
            self.measurement.note_layer(site.layer)
        if outer and outer.card:
            if outer.card == card:
                return forward(*args, **kwargs)
            self._interventions += 1  # Its result will be on another card than its caller.
        was_on, self.site = self._switch(card is None), site
        try:
            if card is None:
                return forward(*args, **kwargs)
            # It stays current afterwards, for a custom kernel that takes the layer's result.
            torch.cuda.set_device(card)
            return self._run_layer(site, card, forward, args, kwargs, training)
        finally:
            if outer and outer.card:
                torch.cuda.set_device(outer.card)
            self.site = outer
            self._switch(was_on)

    def apply_function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a custom autograd.Function as a layer, since its backward() needs one card too."""
        operands = operands_of(args, kwargs) if self._is_on else []
        is_checkpoint = any(map(callable, args))
        if is_checkpoint or len({each.device for each in operands if each.is_cuda}) < 2:
            return apply(*args, **kwargs)
        card = card_for("linear", operands, {}, self._latest) or self._latest
        outer, self.site, self._interventions = self.site, None, self._interventions + 1
        try:
            return self.run(Site(card, card), apply, args, kwargs, training=True)
        finally:
            self.site = outer
            torch.cuda.set_device((outer and outer.card) or card)

    def _run_layer(
        self,
        site: Site,
        card: torch.device,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        training: bool,
    ) -> Any:
        lent: list[tuple[Tensor, Tensor, Version]] = []

        def lend(tensor: Tensor) -> Tensor:
            if tensor.device == card or not tensor.is_cuda:
                return tensor
            there = self._copies.on(card, tensor)
            lent.append((tensor, there, self._copies.version(there)))
            return there

        # A list is left as it is, since the layer may add to it for its caller.
        args = map_operands(lend, args, in_lists=False)
        kwargs = {key: map_operands(lend, each, in_lists=False) for key, each in kwargs.items()}
        values = *args, *kwargs.values()
        devices = frozenset(each.device for each in tensors_in(values))
        kind = training, bool(self._losses), devices, *map(type, values)
        self._latest, before = card, (self._interventions, _replacements)
        self._copies.note_write(card)
        has_returned = self._pipeline and self._pipeline.has_returned
        is_watched = bool(
            site.local_calls.get(kind) != _replacements or self.measurement or has_returned
        )
        self._switch(is_watched)
        result = forward(*args, **kwargs)
        self._switch(False)
        if is_watched and before == (self._interventions, _replacements):
            site.local_calls[kind] = _replacements
        for loan in lent:
            self._copies.write_back(*loan)
        return result

    def _switch(self, on: bool) -> bool:
        """Put the mode on torch's stack or take it off, and return whether it was on."""
        was_on = self._is_on
        if on and not was_on:
            self.__enter__()  # type: ignore[no-untyped-call]
            self._is_on = True
        elif was_on and not on and _get_current_function_mode() is self:  # Or another is above.
            self.__exit__(None, None, None)
            self._is_on = False
        return was_on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            result = func(*args)
            if func.__self__ is Tensor.data:  # Only the mode would see a write to that.
                self._copies.note_alias(args[0], result)
                self._interventions += 1
            return result
        operands = operands_of(args, kwargs)
        devices = {each.device for each in operands}
        if (written := written_by(name, operands, kwargs)) is not None:
            self._copies.note_write_to(written)
        if self._pipeline and name in CONVERSIONS:
            result = self._convert(func, args, kwargs)
        elif len(devices) > 1 and (card := card_for(name, operands, kwargs, self._latest)):
            result = self._gather(card, func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if self._pipeline:
            self._pipeline.keep(operands)
        if self.measurement:
            self.measurement.note_operator(name, operands, result)
        if self._losses and isinstance(result, Tensor):
            self._interventions += self._losses.note(func, args, kwargs, result)
        return result

    def _gather(self, card: torch.device, func: Any, args: Any, kwargs: Any) -> Any:
        def call(wanted: Callable[[Tensor], object]) -> Any:
            def move(tensor: Tensor) -> Tensor:
                if tensor.device == card or not wanted(tensor):
                    return tensor
                self._interventions += 1
                # Code outside the model may go through all of its weights, which would not fit.
                is_kept = self.site or not isinstance(tensor, nn.Parameter)
                return self._copies.on(card, tensor) if is_kept else tensor.to(card)

            keywords = {key: map_operands(move, each) for key, each in kwargs.items()}
            return func(*map_operands(move, args), **keywords)

        try:
            return call(lambda tensor: tensor.is_cuda)
        except RuntimeError:
            # Some operators take indices or lengths on the host, and some insist on that.
            if not any(each.is_cpu and each.dim() for each in operands_of(args, kwargs)):
                raise
        return call(lambda tensor: tensor.is_cuda or tensor.dim())

    def _convert(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The model's own to(), which would make the two cards wait for each other."""
        tensor, *others = args
        if tensor.is_cuda and "memory_format" not in kwargs:
            card = func(tensor.new_empty(0), *others, **kwargs).device
            if card.type == "cuda" and card != tensor.device:
                self._interventions += 1
                tensor = self._copies.transfer(tensor, card)
        return func(tensor, *others, **kwargs)
