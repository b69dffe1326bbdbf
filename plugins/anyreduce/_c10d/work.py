"""The Work handles and the Futures that calls to torch.distributed return."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyreduce._autograd import after_backward, positions
from anyreduce._backends.background import Call, CallQueue
from anyreduce._backends.base import Backend, Transfer
from anyreduce._backends.streams import gpus_of, on_streams, tensors_in
from anyreduce._backends.timing import is_profiling, span, span_until_done
from anyreduce._c10d.callers import Caller, in_a_gradient_hook
from anyreduce._compiling import never_compiled
from anyreduce._errors import CollectiveError
from anyreduce._log import summarize
from anyreduce._patch import replace
from anyreduce._rendezvous.deadline import call_timeout

Results = Sequence[Tensor]

# By default DDP fills its buckets to this size or more, so a smaller one is its last, and has
# nothing left to overlap with.
_SMALL_BUCKET = 1 << 20

_bindings: Any = torch._C._distributed_c10d


def runs_at_once(backend: Backend, caller: Caller, arguments: Sequence[Any]) -> bool:
    """Whether a call is to block, and run on the calling thread."""
    if caller is Caller.REDUCER:
        bucket = arguments[0][0]
        is_small = bucket.nbytes < _SMALL_BUCKET and backend.queue.last is None
        return is_small or not _is_on_known_streams(bucket)
    return caller is not Caller.GOES_ON or not all(map(_is_on_known_streams, tensors_in(arguments)))


def started_work(backend: Backend, collective: Callable[[], Results], caller: Caller) -> dist.Work:
    """Start `collective`, and return the kind of Work that `caller` can use."""
    results: list[Tensor] = []
    queue, from_reducer = backend.queue, caller is Caller.REDUCER
    call = backend.start(lambda: results.extend(collective()))
    in_backward = from_reducer or in_a_gradient_hook()
    if is_profiling():
        span_until_done(call.name, call.when_done if in_backward else None)
    if in_backward:
        _wait_after_backward(queue, call)
    if not from_reducer:
        return CollectiveWork(queue, call, results)
    # The reducer would take an exception for a tensor. One that a callback raises, it understands.
    future = _CallFuture(queue, call, results).then(lambda done: done.value())
    work: dist.Work = _bindings._create_work_from_future(future)
    return work


def completed_work(results: Results = (), *, same_stream: bool = False) -> dist.Work:
    """Return a Work that is done. Unless its waiter is on the `same_stream`, it orders that.

    It is one of torch's own. C++ callers cannot reach result() of a Python subclass, and once its
    Python half is freed they wait on it for ever.
    """
    future: Any = torch._C.Future([] if same_stream else gpus_of(results))
    future.set_result(list(results))
    work: dist.Work = _bindings._create_work_from_future(future)
    return work


def finish_gpu_work(tensors: Sequence[Tensor]) -> None:
    """Wait for the current streams, since the thread of a send or a receive is on another."""
    for gpu in gpus_of(tensors):
        torch.cuda.current_stream(gpu).synchronize()


def seconds_of(timeout: timedelta | None) -> float | None:
    """Read the timeout of one call. For none, torch passes zero or a negative one."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


@never_compiled()
class CollectiveWork(dist.Work):
    """A call with async_op=True. Only Python ever holds one."""

    def __init__(self, queue: CallQueue, call: Call, results: Results) -> None:
        super().__init__()
        self._queue, self._call, self._results = queue, call, list(results)

    def wait(self, timeout: timedelta | None = None) -> bool:
        with span("wait"):
            self._queue.wait(self._call, seconds_of(timeout))
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._call.is_completed()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._call.error() if self._call.outcome.done() else None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> "torch.futures.Future[Any]":
        return self._future

    @functools.cached_property
    def _future(self) -> "_CallFuture":
        return _CallFuture(self._queue, self._call, self._results)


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


class _CallFuture(torch.futures.Future[Any]):
    """The Future of a call. Unlike torch's own, its wait() ends on Ctrl-C."""

    def __init__(self, queue: CallQueue, call: Call, results: Results) -> None:
        super().__init__(devices=[stream.device for stream in call.order.streams])
        self._queue, self._call = queue, call
        call.when_done(lambda: self._complete(results))

    def wait(self) -> Any:
        self._queue.wait(self._call)
        return super().wait()

    def _complete(self, results: Results) -> None:
        if error := self._call.outcome.exception():
            is_plain = isinstance(error, Exception)
            self.set_exception(error if is_plain else CollectiveError(summarize(error)))
            return
        with on_streams(self._call.order.streams):  # Where it records the events for its waiters.
            self.set_result(results)


def _is_on_known_streams(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.is_cuda


def _wait_after_backward(queue: CallQueue, call: Call) -> None:
    """Wait before DDP does, which would not see Ctrl-C, and would raise a plain RuntimeError."""

    def wait() -> None:
        with span("wait"):
            queue.wait(call)
            queue.drain()

    after_backward(next(positions), wait)


def _wait(work: dist.Work, timeout: timedelta = timedelta(0)) -> bool:
    """Work.wait(). A Work that is made from a Future refuses a timeout, even when it is done."""
    return _stock_wait(work) if timeout and work.is_completed() else _stock_wait(work, timeout)


def _set_forward_pass_work(reducer: object, work: dist.Work, is_static: bool) -> None:
    """Hand the reducer the count of ranks that have not joined, in a Work that C++ can read."""
    if isinstance(work, CollectiveWork):
        work = completed_work(work.result())
    _stock_set_forward_pass_work(reducer, work, is_static)


_stock_wait = dist.Work.wait
replace(dist.Work, "wait", _wait)
_stock_set_forward_pass_work = _bindings.Reducer._set_forward_pass_work_handle
replace(_bindings.Reducer, "_set_forward_pass_work_handle", _set_forward_pass_work)
