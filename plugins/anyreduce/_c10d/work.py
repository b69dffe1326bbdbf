"""The Work handles of collectives that have finished, and of sends and receives."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyreduce._backends.execution import Transfer
from anyreduce._queue.streams import gpus_of, refuse_capture
from anyreduce._rendezvous.deadline import call_timeout
from anyreduce._torch.compiling import never_compiled

Results = Sequence[Tensor]

_bindings: Any = torch._C._distributed_c10d
# One of torch's own. C++ callers cannot reach result() of a Python subclass, and once its Python
# half is freed they wait on it for ever.
work_from: Callable[[object], dist.Work] = _bindings._create_work_from_future


def completed_work(results: Results = (), *, same_stream: bool = False) -> dist.Work:
    """Return a Work that is done. Unless its waiter is on the `same_stream`, it orders that."""
    future: Any = torch._C.Future(gpus := [] if same_stream else gpus_of(results))
    complete(future, list(results), gpus)
    return work_from(future)


def complete(future: Any, value: object, gpus: Sequence[torch.device]) -> None:
    """A Future's callbacks run on the GPU that is current now, and would open a context there."""
    if not gpus:
        future.set_result(value)
        return
    with torch.cuda.device(gpus[0]):
        future.set_result(value)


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
