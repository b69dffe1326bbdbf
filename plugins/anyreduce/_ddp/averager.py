"""Decides which backward passes end in an average of a model's gradients, and makes it."""

import collections
import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from anyreduce._backends.interface import Backend
from anyreduce._ddp.state import average_gradients, broadcast_all, shared_buffers, shared_parameters
from anyreduce._tensors.descriptions import describe_set
from anyreduce._torch.autograd import after_backward, is_whole_pass, positions

_models_so_far: weakref.WeakKeyDictionary[Backend, int] = weakref.WeakKeyDictionary()
_averagers: weakref.WeakSet["Averager"] = weakref.WeakSet()
_STEPPED = -1


# An output may refer to a whole trainer, or to a data set.
_MOST_OBJECTS = 1000
_NOT_OUTPUTS = (type, types.ModuleType, types.FunctionType, nn.Module)


class Averager:
    """Averages after each backward pass that gives a gradient to a parameter of `module`.

    That holds from a forward pass until the parameter is stepped. Later, a gradient can only come
    from a call of the bare module, which under DDP too is a rank's own business.

    A pass may be averaged after another, since the mean of equal gradients is those gradients.
    Ranks compare the model, its trainable parameters and the pass, so unlike ones never mix.
    """

    def __init__(self, module: nn.Module, backend: Backend, copied_at: int | None = None) -> None:
        self._module, self._backend = module, backend
        # Models that share a pass are averaged in the order of their making.
        self._position = next(positions) if copied_at is None else copied_at
        # One rank alone may make a copy, so that is numbered when the ranks first use it together.
        self._number = self._next_number() if copied_at is None else None
        self._hooked: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._versions: dict[int, int] = {}  # Of the parameters, at the last forward pass.
        self._passes = 0  # Since then.
        self._awaits_local_pass = False
        _averagers.add(self)
        _watch_optimizers()

    def expect(self, output: object) -> None:
        """Note a forward pass whose gradients are to be averaged."""
        parameters = [p for p in shared_parameters(self._module).values() if p.requires_grad]
        self._versions = {id(parameter): parameter._version for parameter in parameters}
        self._passes = 0
        for parameter in parameters:
            if id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_post_accumulate_grad_hook(_weakly(self._on_gradient))
        if parameters:  # A rank that has used none of them must take part all the same.
            _on_backward_through(output, self._queue_average)  # Which keeps this alive.

    def expect_nothing(self) -> None:
        """Note a forward pass inside no_sync()."""
        self._versions, self._awaits_local_pass = {}, True

    @contextlib.contextmanager
    def interlude(self) -> Iterator[None]:
        """After a no_sync() block that ran its own backward passes, go on as before it."""
        versions = self._versions
        yield
        if not (self._awaits_local_pass or self._versions):
            self._versions = versions

    def broadcast_buffers(self) -> None:
        if buffers := list(shared_buffers(self._module).values()):
            contents = describe_set(
                f"buffers of {self._name()}", [each.numel() for each in buffers]
            )
            broadcast_all(self._backend, buffers, contents)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._awaits_local_pass = False
        if (version := self._versions.get(id(parameter))) is None:
            return
        if not self._passes or (version == parameter._version and not self._backend.closed):
            self._queue_average()

    def _queue_average(self) -> None:
        after_backward(self._position, self._average)

    def _average(self) -> None:
        self._passes += 1
        shared = enumerate(shared_parameters(self._module).values())
        trainable = {position: each for position, each in shared if each.requires_grad}
        parameters = list(trainable.values())
        contents = describe_set(f"gradients of {self._name()}", list(trainable))
        gradients = [parameter.grad for parameter in parameters]
        means = average_gradients(
            self._backend, parameters, gradients, f"{contents}, backward pass {self._passes}"
        )
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean

    def _name(self) -> str:
        self._number = self._number or self._next_number()
        return f"model {self._number}"

    def _next_number(self) -> int:
        _models_so_far[self._backend] = _models_so_far.get(self._backend, 0) + 1
        return _models_so_far[self._backend]


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Make a hook that lets go: the parameters outlive a wrapper that is thrown away."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: alive(*arguments) if (alive := reference()) else None


@functools.cache
def _watch_optimizers() -> None:
    """Note each step, since a fused optimizer leaves a parameter's version as it was."""

    def on_step(optimizer: Optimizer, *_: object) -> None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for averager in _averagers:
            averager._versions |= dict.fromkeys(stepped & averager._versions.keys(), _STEPPED)

    register_optimizer_step_post_hook(on_step)


def _on_backward_through(output: object, callback: Callable[[], None]) -> None:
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
