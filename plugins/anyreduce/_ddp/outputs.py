"""Hooks the tensors behind a model's output, whatever holds them."""

import collections
import gc
import types
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from anyreduce._autograd import is_whole_pass

# An output may refer to a whole trainer, or to a data set.
_MOST_OBJECTS = 1000
_NOT_OUTPUTS = (type, types.ModuleType, types.FunctionType, nn.Module)


def on_backward_through(output: object, callback: Callable[[], None]) -> None:
    """Call `callback` in each plain backward() that goes through a tensor in `output`."""

    def hook(_: object) -> None:
        if is_whole_pass():
            callback()

    tensors = [tensor for tensor in _tensors_in(output) if tensor.requires_grad]
    # A tensor's own hook would also fire where it is the target of autograd.grad().
    for node in (nodes := {tensor.grad_fn for tensor in tensors if tensor.grad_fn}):
        node.register_prehook(hook)
    for leaf in () if nodes else tensors:  # Such as a zero that stands for a loss.
        if not isinstance(leaf, nn.Parameter):
            leaf.register_post_accumulate_grad_hook(hook)


def _tensors_in(output: object) -> Iterator[Tensor]:
    """Yield the tensors in containers, and in objects such as a dataclass or a distribution."""
    queue, opened = collections.deque(tree_leaves(output)), set[int]()
    while queue:
        if isinstance(thing := queue.popleft(), Tensor):
            yield thing
        elif len(opened) < _MOST_OBJECTS and id(thing) not in opened:
            opened.add(id(thing))
            if not isinstance(thing, _NOT_OUTPUTS):
                queue.extend(gc.get_referents(thing)[:_MOST_OBJECTS])
