"""Tells where a backward pass is, and runs callbacks at the end of a whole one."""

import itertools
import weakref
from collections.abc import Callable

import torch

positions = itertools.count()  # Callbacks that share a pass run in the order of theirs.


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def can_hook_saved_tensors() -> bool:
    """Whether new hooks are allowed, and would replace none of the program's."""
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            pass  # That raises if none is allowed.
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # This, if there are some.
            return True
    except RuntimeError:
        return False


def is_whole_pass() -> bool:
    """In a hook, whether this is a plain backward(), and not autograd.grad() or inputs=."""
    return bool(torch.autograd._is_checkpoint_valid())


def after_backward(position: int, callback: Callable[[], None]) -> None:
    """In a hook, call `callback` once when the outermost pass ends, in order of `position`."""
    task = torch._C._current_graph_task_id()
    if (current := _passes.get(task)) is None:
        current = _passes[task] = _Pass()
        torch.autograd.Variable._execution_engine.queue_callback(current.end)
    current.callbacks[position] = callback


class _Pass:
    """One run of the autograd engine, which keeps this alive. So a pass that raises leaves none."""

    def __init__(self) -> None:
        self.callbacks: dict[int, Callable[[], None]] = {}

    def end(self) -> None:
        # Reentrant checkpointing runs a pass inside a node of another, and not alike on all ranks.
        outer = torch._C._current_autograd_node()
        later = [node for node, _ in outer.next_functions if node] if outer else []
        if later and is_whole_pass():
            self._hook = later[0].register_prehook(self._join_outer_pass)
        else:
            for position in sorted(self.callbacks):
                self.callbacks[position]()

    def _join_outer_pass(self, gradients: object) -> None:
        self._hook.remove()
        for position, callback in self.callbacks.items():
            after_backward(position, callback)


_passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
