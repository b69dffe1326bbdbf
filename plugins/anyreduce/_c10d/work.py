"""The Work of each call: one that has finished, a send or receive, or one that is in the queue.

The last is one of torch's own, made from a Future, since C++ may come to hold it. Its methods would
swallow an error and miss Ctrl-C, so for Python they are replaced.
"""

import enum
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from anyreduce._backends.execution import Transfer
from anyreduce._backends.interface import Backend
from anyreduce._c10d.callbacks import complete, order_callbacks
from anyreduce._errors import CollectiveError
from anyreduce._log import summarize
from anyreduce._patch import Stock
from anyreduce._queue.calls import Call, CallQueue, finish_gpu_calls
from anyreduce._queue.streams import gpus_of, on_streams, refuse_capture, tensors_in
from anyreduce._queue.timing import span, span_until_done
from anyreduce._rendezvous.deadline import call_timeout
from anyreduce._torch.autograd import after_backward, positions
from anyreduce._torch.compiling import never_compiled
from anyreduce._torch.private import is_profiling

# By default DDP fills its buckets to this size or more, so a smaller one is its last, and has
# nothing left to overlap with.
_SMALL_BUCKET = 1 << 20
_bindings: Any = torch._C._distributed_c10d
# In this mode, from torch 2.6, a compiled graph waits for the call through a registry of C++.
_graph_will_wait = getattr(_bindings, "_allow_inflight_collective_as_graph_input", lambda: False)

Results = Sequence[Tensor]

# One of torch's own. C++ callers cannot reach result() of a Python subclass, and once its Python
# half is freed they wait on it for ever.
work_from: Callable[[object], dist.Work] = _bindings._create_work_from_future


def completed_work(results: Results = (), *, same_stream: bool = False) -> dist.Work:
    """Return a Work that is done. Unless its waiter is on the `same_stream`, it orders that."""
    future: Any = torch._C.Future(gpus := [] if same_stream else gpus_of(results))
    complete(future, list(results), gpus)
    return work_from(future)


def finish_gpu_work(tensors: Sequence[Tensor]) -> None:
    """Wait for the current streams, since the thread of a send or a receive is on another."""
    refuse_capture(tensors)
    for gpu in gpus_of(tensors):
        torch.cuda.current_stream(gpu).synchronize()


def seconds_of(timeout: timedelta | None) -> float | None:
    """Read the timeout of one call. For none, torch passes zero or a negative one."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


@never_compiled()
class TransferWork(dist.Work):
    """A send or a receive. Only Python ever holds one."""

    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer

    def wait(self, timeout: timedelta | None = None) -> bool:
        with call_timeout(seconds_of(timeout)):
            self._transfer.wait()
        return True

    def is_completed(self) -> bool:
        return self._transfer.done()

    def _source_rank(self) -> int:
        return self._transfer.wait()

    source_rank = _source_rank


class Caller(enum.Enum):
    """How the caller of a collective will wait for it.

    A call may return early only to a caller that would see its error. torch's C++ sees none in the
    Work that we can give it, except for DDP's reducer, which takes the Future.
    """

    WAITS = "a function of torch.distributed, without async_op"
    GOES_ON = "a function of torch.distributed, with async_op=True"
    REDUCER = "DDP's reducer, during a backward pass"
    OTHER = "other C++, or code that calls the group's own methods"


def caller_of(own_frame: FrameType, opts: Any) -> Caller:
    """Go by the stack, since C++ leaves `opts.asyncOp` true, and older torch has no such field."""
    if not getattr(opts, "asyncOp", True):
        return Caller.WAITS
    frame = own_frame.f_back
    while frame and frame.f_globals.get("__name__", "").startswith("torch._dynamo."):
        frame = frame.f_back  # A wrapper from never_compiled().
    if frame and frame.f_globals is vars(distributed_c10d):
        for name in ("async_op", "async_ops"):  # The second is the coalescing manager's.
            if name in frame.f_code.co_varnames:
                return Caller.GOES_ON if frame.f_locals.get(name) else Caller.WAITS
        return Caller.OTHER
    from_the_engine = frame is None or frame.f_globals is vars(torch.autograd.graph)
    return Caller.REDUCER if from_the_engine and in_a_gradient_hook() else Caller.OTHER


def in_a_gradient_hook() -> bool:
    """Whether this runs where DDP starts a bucket, or calls a comm hook."""
    node = torch._C._current_autograd_node()
    return node is not None and node.name().endswith("::AccumulateGrad")  # MSVC adds "struct".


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
    _futures[work] = future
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


_futures = weakref.WeakKeyDictionary[dist.Work, _CallFuture]()  # Of calls with async_op=True.
# What the methods of their Works do, beside `wait`.
WORK_METHODS: dict[str, Callable[[_CallFuture], object]] = {
    "result": lambda future: future.wait(),
    "get_future": lambda future: future,
    "is_completed": lambda future: future.done() and future.call.order.is_done(),
    "is_success": lambda future: not (future.done() and future.call.error()),
}


def _is_on_known_streams(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not tensor.is_sparse)  # It has no record_stream().


def _wait_after_backward(queue: CallQueue, call: Call) -> None:
    """Wait before DDP does, which would not see Ctrl-C, and would raise a plain RuntimeError."""

    def wait() -> None:
        with span("wait"):
            queue.wait(call)
            queue.drain()

    after_backward(next(positions), wait)


def redirected(stock: Stock, work: dist.Work) -> Any:
    return WORK_METHODS[stock.__name__](_futures[work]) if work in _futures else stock(work)


def wait(stock: Stock, work: dist.Work, timeout: timedelta = timedelta(0)) -> Any:
    if work in _futures:
        _futures[work].wait(seconds_of(timeout))
        return True
    # A Work that is made from a Future refuses a timeout, even when it is done.
    return stock(work) if timeout and work.is_completed() else stock(work, timeout)


def set_forward_pass_work(stock: Stock, reducer: object, work: dist.Work, is_static: bool) -> None:
    """Under join(), wait here for the count of ranks, where a lost one raises our own error."""
    if work in _futures:
        work.wait()
    stock(reducer, work, is_static)


def synchronize(stock: Stock, *args: Any) -> Any:
    finish_gpu_calls()
    return stock(*args)
