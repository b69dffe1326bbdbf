"""The Work handles that calls to torch.distributed return."""

import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.torch_version import TorchVersion

from anyreduce._backends.base import Transfer

# Older C++ callers keep a Work but not its Python half, and then wait on it for ever. There, no
# Work is ever freed: one that only `_immortal` refers to is used again.
_CALLERS_DROP_PYTHON_WORK = TorchVersion(torch.__version__) < "2.7"
_immortal: list["_CompletedWork"] = []
_UNUSED_REFERENCES = 3  # The list, the loop variable, and getrefcount's argument.


def completed_work(results: Sequence[Tensor] = ()) -> dist.Work:
    finish_gpu_work(results)
    work = next((work for work in _immortal if sys.getrefcount(work) <= _UNUSED_REFERENCES), None)
    if work is None:
        work = _CompletedWork()
        if _CALLERS_DROP_PYTHON_WORK:
            _immortal.append(work)
    work.results = list(results)
    return work


def finish_gpu_work(tensors: Sequence[Tensor]) -> None:
    """Wait for the current streams, since the tensors' next user may be on another."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


class _CompletedWork(dist.Work):
    """A Work that is already done, since collectives run, and raise, on the calling thread.

    A failed Future would crash DDP's reducer, and torch's own Future-backed Work hides errors.
    """

    results: list[Tensor]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self.results

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.results)
        return future


class PendingWork(dist.Work):
    def __init__(self, transfer: Transfer) -> None:
        super().__init__()
        self._transfer = transfer

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._transfer.wait()
        return True

    def is_completed(self) -> bool:
        return self._transfer.done()

    def _source_rank(self) -> int:
        return self._transfer.wait()

    source_rank = _source_rank
