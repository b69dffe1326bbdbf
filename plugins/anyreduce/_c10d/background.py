"""The Work and the Future of a collective that returns at once.

The Work is one of torch's own, made from the Future, since C++ may come to hold it. Its methods
would swallow an error and miss Ctrl-C, so for Python they are replaced.
"""

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyreduce._autograd import after_backward, positions
from anyreduce._backends.background import CallQueue, finish_gpu_calls
from anyreduce._backends.base import Backend
from anyreduce._backends.call import Call
from anyreduce._backends.streams import on_streams, tensors_in
from anyreduce._backends.timing import is_profiling, span, span_until_done
from anyreduce._c10d.callbacks import order_callbacks
from anyreduce._c10d.callers import Caller, in_a_gradient_hook
from anyreduce._c10d.work import Results, seconds_of, work_from
from anyreduce._compiling import never_compiled
from anyreduce._errors import CollectiveError
from anyreduce._log import summarize
from anyreduce._patch import replace

# By default DDP fills its buckets to this size or more, so a smaller one is its last, and has
# nothing left to overlap with.
_SMALL_BUCKET = 1 << 20
# In this mode, from torch 2.6, a compiled graph waits for the call through a registry of C++.
_graph_will_wait = getattr(
    torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", lambda: False
)


def runs_at_once(backend: Backend, caller: Caller, arguments: Sequence[Any]) -> bool:
    """Whether a call is to block, and run on the calling thread."""
    if backend.world_size == 1 or backend.queue.in_a_callback() or _graph_will_wait():
        return True
    if caller is Caller.REDUCER:
        bucket = arguments[0][0]
        nbytes = bucket.numel() * bucket.element_size()  # A sparse one has no .nbytes.
        is_small = nbytes < _SMALL_BUCKET and backend.queue.last is None
        return is_small or not _is_on_known_streams(bucket)
    return caller is not Caller.GOES_ON or not all(map(_is_on_known_streams, tensors_in(arguments)))


def started_work(backend: Backend, collective: Callable[[], Results], caller: Caller) -> dist.Work:
    """Start `collective`, and return the kind of Work that `caller` can use."""
    results: list[Tensor] = []
    call = backend.start(lambda: results.extend(collective()))
    in_backward = in_a_gradient_hook()
    if is_profiling():
        span_until_done(call.name, call.when_done if in_backward else None)
    if in_backward:
        _wait_after_backward(backend.queue, call)
    future = _CallFuture(backend.queue, call, results)
    if caller is Caller.REDUCER:
        # It would take an exception for a tensor. One that a callback raises, it understands.
        return work_from(future.then(lambda done: done.value()))
    order_callbacks(future, backend.queue, future.gpus)
    work = work_from(future)
    _methods[work] = _WorkMethods(future)
    return work


@never_compiled()
class _CallFuture(torch.futures.Future[Any]):
    """The Future of a call. Unlike torch's own, its wait() ends on Ctrl-C."""

    def __init__(self, queue: CallQueue, call: Call, results: Results) -> None:
        self.gpus = [stream.device for stream in call.order.streams]
        super().__init__(devices=list(self.gpus))
        self._queue, self.call = queue, call
        call.when_done(lambda: self._complete(results))

    def wait(self, timeout: float | None = None) -> Any:
        with span("wait"):
            self._queue.wait(self.call, timeout)
        return super().wait()

    def _complete(self, results: Results) -> None:
        error = self.call.outcome.exception()
        try:
            # Where it records events for its waiters, and runs its callbacks.
            with on_streams(self.call.order.streams):
                if error:
                    self._fail(error)
                else:
                    self.set_result(results)
        except Exception as own:  # The GPU has failed, and a waiter in C++ must not hang.
            if not self.done():
                self._fail(error or own)

    def _fail(self, error: BaseException) -> None:
        is_plain = isinstance(error, Exception)
        self.set_exception(error if is_plain else CollectiveError(summarize(error)))


class _WorkMethods:
    """What the methods of a Work do, for a call with async_op=True."""

    def __init__(self, future: _CallFuture) -> None:
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.wait(seconds_of(timeout))
        return True

    def result(self) -> Any:
        return self._future.wait()

    def get_future(self) -> _CallFuture:
        return self._future

    def is_completed(self) -> bool:
        return self._future.done() and self._future.call.order.is_done()

    def is_success(self) -> bool:
        return not (self._future.done() and self._future.call.error())


_methods = weakref.WeakKeyDictionary[dist.Work, _WorkMethods]()


def _is_on_known_streams(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not tensor.is_sparse)  # It has no record_stream().


def _wait_after_backward(queue: CallQueue, call: Call) -> None:
    """Wait before DDP does, which would not see Ctrl-C, and would raise a plain RuntimeError."""

    def wait() -> None:
        with span("wait"):
            queue.wait(call)
            queue.drain()

    after_backward(next(positions), wait)


def _redirected(name: str) -> Callable[..., Any]:
    stock = getattr(dist.Work, name)

    def method(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        ours = _methods.get(work)
        return getattr(ours, name)(*args, **kwargs) if ours else stock(work, *args, **kwargs)

    return method


def _set_forward_pass_work(reducer: object, work: dist.Work, is_static: bool) -> None:
    """Under join(), wait here for the count of ranks, where a lost one raises our own error."""
    if work in _methods:
        work.wait()
    _stock_set_forward_pass_work(reducer, work, is_static)


def _after_our_calls(name: str) -> Callable[..., Any]:
    """Make a synchronize() of the device cover background calls, as it does NCCL's."""
    stock = getattr(torch._C, name)

    def synchronize(*args: Any) -> Any:
        finish_gpu_calls()
        return stock(*args)

    return synchronize


if hasattr(torch._C, "_cuda_synchronize"):
    replace(torch._C, "_cuda_synchronize", _after_our_calls("_cuda_synchronize"))
if hasattr(torch._C, name := "_accelerator_synchronizeDevice"):
    replace(torch._C, "_accelerator_synchronizeDevice", _after_our_calls(name))
replace(dist.Work, "wait", _redirected("wait"))
replace(dist.Work, "result", _redirected("result"))
replace(dist.Work, "get_future", _redirected("get_future"))
replace(dist.Work, "is_completed", _redirected("is_completed"))
replace(dist.Work, "is_success", _redirected("is_success"))
_Reducer: Any = dist.Reducer
_stock_set_forward_pass_work = _Reducer._set_forward_pass_work_handle
replace(_Reducer, "_set_forward_pass_work_handle", _set_forward_pass_work)
