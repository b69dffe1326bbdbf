"""The interface of a backend, with the checks of its arguments, and the backend of one rank."""

import abc
import math
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from anyreduce._backends.execution import Execution, Transfer
from anyreduce._errors import BackendError, CollectiveError, OptionError
from anyreduce._log import count
from anyreduce._rendezvous.config import WHOLE_JOB
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._tensors.aliasing import apart_from, writable
from anyreduce._tensors.arithmetic import require_reducible
from anyreduce._tensors.conversions import HOST, empty
from anyreduce._tensors.descriptions import describe, describe_dtype, describe_sparse
from anyreduce._tensors.sums import Factor, reduce_sparse, require_scalable, sum_premultiplied
from anyreduce._torch.compiling import never_compiled

if TYPE_CHECKING:
    from torch.distributed import Store


T = TypeVar("T")


class BackendContext(NamedTuple):
    """What a backend is opened with."""

    rendezvous: Rendezvous
    device: torch.device
    reduction: str
    store: "Store | None"  # None without torch.distributed.
    hosts: Sequence[Sequence[int]] = ()  # The ranks on each, for a hierarchical reduction.


@never_compiled("all_reduce", "broadcast", "all_gather", "barrier")
class Backend(Execution, abc.ABC):
    """The collectives behind a Group. The public methods check arguments, and call `_run`.

    A subclass writes the four abstract methods, which are enough for DDP. The rest serve other
    calls to torch.distributed, and raise until they are overridden.

    Where Gloo leaves autograd's version counter alone, so do we, by writing through `.data`.
    """

    def all_reduce(self, tensor: Tensor, op: str, contents: str = "") -> None:
        """`contents` says what a buffer holds, for the ranks to compare with the rest."""
        require_reducible(tensor.dtype, op)
        description = f"all_reduce ({op}) of {describe(tensor, contents)}"
        self._run(description, self._all_reduce, self._output(tensor).data, op)

    def all_reduce_sparse(self, tensor: Tensor, op: str) -> None:
        require_reducible(tensor.dtype, op)
        if op not in ("sum", "mean"):
            raise OptionError(
                f'op="{op}" is not defined for sparse tensors. Use a sum, or to_dense().'
            )
        description = f"all_reduce ({op}) of {describe_sparse(tensor)}"
        self._run(description, reduce_sparse, self._all_gather, self.world_size, tensor, op)

    def broadcast(self, tensor: Tensor, source: int, contents: str = "") -> None:
        description = f"broadcast from rank {self.names[source]} of {describe(tensor, contents)}"
        tensor = tensor if source == self.rank else self._output(tensor).data
        self._run(description, self._broadcast, tensor, source)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        self._require_one_each(outputs, like=tensor)

        def gather(outputs: Sequence[Tensor], tensor: Tensor) -> None:
            self._all_gather(outputs, *apart_from(outputs, [tensor]))

        outputs = list(map(self._output, outputs))
        self._run(f"all_gather of {describe(tensor)}", gather, outputs, tensor)

    def barrier(self) -> None:
        self._run("barrier", self._barrier)

    def compare(self, description: str) -> bool:
        """Raise unless all ranks give the same description. Return whether it could be checked."""
        self._run(description, self._barrier)
        return True

    def monitored_barrier(self) -> None:
        """Wait as a barrier does, and at the timeout name a rank that is late."""
        self.barrier()

    def untimed_barrier(self) -> Callable[[], object] | None:
        """Return a barrier with no timeout, which a death still ends, if there can be one."""

        def wait() -> None:
            self.queue.drain()
            self.monitor.gather(None, "at a barrier", math.inf)

        return wait if self.monitor.connections.inbox else None

    def reduce(self, tensor: Tensor, op: str, destination: int) -> None:
        require_reducible(tensor.dtype, op)
        description = f"reduce ({op}) to rank {self.names[destination]} of {describe(tensor)}"
        keep = destination == self.rank
        self._run(
            description, self._reduce, self._output(tensor).data if keep else tensor, op, keep
        )

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        require_reducible(output.dtype, op)
        self._require_one_each(inputs, like=output)

        def scatter(output: Tensor, inputs: Sequence[Tensor]) -> None:
            self._reduce_scatter(output, apart_from([output], inputs), op)

        description = f"reduce_scatter ({op}) of {describe(output)}"
        self._run(description, scatter, self._output(output), inputs)

    def sum_premultiplied(
        self, name: str, output: Tensor | None, inputs: Tensor | Sequence[Tensor], factor: Factor
    ) -> None:
        """Reduce one tensor, or reduce-scatter several, after each rank has scaled its own."""

        def sum_into_first(parts: list[Tensor]) -> None:
            if len(parts) == 1:
                self._reduce(parts[0], "sum", keep=output is not None)
            else:
                self._reduce_scatter(parts[0], parts, "sum")

        output = None if output is None else self._output(output)
        if isinstance(inputs, Tensor):
            inputs = [inputs if output is None else (output := output.data)]
        else:
            self._require_one_each(inputs, like=cast(Tensor, output))
        require_scalable(inputs[0], factor)
        description = f"premultiplied {name} of {describe(inputs[0])}"
        self._run(description, sum_premultiplied, sum_into_first, output, inputs, factor)

    def all_to_all(self, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Send inputs[r] to rank r, and fill outputs[r] from it. Sizes may differ, or be zero."""
        tensors = [*inputs, *outputs]
        dtypes = {describe_dtype(tensor) for tensor in tensors}
        if len(dtypes) != 1 or not len(inputs) == len(outputs) == self.world_size:
            raise OptionError(f"{name} needs one tensor for each rank, and all of one dtype.")
        outputs = list(map(self._output, outputs))

        def check_and_exchange(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            sizes = torch.tensor([tensor.numel() for tensor in tensors], device="cpu")
            table = sizes.new_empty(self.world_size, len(sizes))
            self._all_gather(table.unbind(), sizes)
            sent, expected = table[:, : self.world_size], table[:, self.world_size :].t()
            for sender, receiver in (sent != expected).nonzero().tolist():
                raise CollectiveError(
                    f"The ranks disagree in {name}: rank {self.names[sender]} sends "
                    f"{count(int(sent[sender, receiver]), 'element')}, but rank "
                    f"{self.names[receiver]} expects {int(expected[sender, receiver])}."
                )
            self._all_to_all(outputs, apart_from(outputs, inputs), longest=int(sent.max()))

        self._run(f"{name} of {dtypes.pop()}", check_and_exchange, outputs, inputs)

    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        self._unsupported("send")

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        self._unsupported("recv")

    def new_group(
        self, store: "Store", rank: int, names: Sequence[int], timeout: float
    ) -> "Backend":
        self._unsupported("new_group")

    @abc.abstractmethod
    def _all_reduce(self, tensor: Tensor, op: str) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, tensor: Tensor, source: int) -> None: ...

    @abc.abstractmethod
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None: ...

    @abc.abstractmethod
    def _barrier(self) -> None: ...

    def _reduce(self, tensor: Tensor, op: str, keep: bool) -> None:
        """Reduce over all ranks, and write the result into `tensor` only if `keep`."""
        total = tensor if keep else empty(tensor.shape, tensor.dtype, HOST).copy_(tensor)
        self._all_reduce(total, op)

    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        self._unsupported("reduce_scatter")

    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        """`longest` is the most elements that any rank sends to any other."""
        self._unsupported("all_to_all, gather or scatter")

    def _output(self, tensor: Tensor) -> Tensor:
        return writable(tensor) if self.world_size > 1 else tensor

    def _unsupported(self, operation: str) -> NoReturn:
        raise BackendError(f"{type(self).__name__} has no {operation}. Use another backend.")

    def _require_one_each(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        found = [describe(tensor) for tensor in tensors]
        if found != [describe(like)] * self.world_size:
            raise OptionError(
                f"This needs {self.world_size} tensors of {describe(like)}, one for each rank, "
                f"but was given {found}."
            )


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


def broadcast_object(backend: Backend, value: T, source: int) -> T:
    """Send a pickle. Only ranks that have shown the token can send one."""
    sending = backend.rank == source
    data = bytearray(pickle.dumps(value) if sending else b"")
    size = torch.tensor(len(data), device="cpu")
    backend.broadcast(size, source)
    data = data if sending else bytearray(int(size))
    backend.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
    return value if sending else pickle.loads(data)


def gather_objects(backend: Backend, value: object) -> list[Any]:
    return [broadcast_object(backend, value, rank) for rank in range(backend.world_size)]
