"""Backend "none"."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from anyreduce._backends.interface import Backend
from anyreduce._rendezvous.config import WHOLE_JOB


class SingleRank(Backend):
    """A group of one. It is backend "none", and it stands in for shm and for our Gloo."""

    def __init__(self, timeout: float = math.inf, names: Sequence[int] = WHOLE_JOB) -> None:
        super().__init__(0, 1, timeout, names)

    def __reduce__(self) -> tuple[type["SingleRank"], tuple[()]]:
        return SingleRank, ()  # Older Rays pickle a local Learner, and a lock cannot be.

    def untimed_barrier(self) -> Callable[[], object]:
        return self.barrier

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        pass

    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        self._all_gather([output], *inputs)

    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        self._all_gather(outputs, *inputs)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        pass

    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        outputs[0].copy_(tensor.reshape(outputs[0].shape))

    def _barrier(self) -> None:
        pass
