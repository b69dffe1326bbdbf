"""What a backend must do, and the checks that all of them share."""

import abc
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from anyreduce._backends.arithmetic import require_reducible
from anyreduce._backends.descriptions import describe, describe_dtype, disagreement
from anyreduce._errors import CollectiveError, OptionError
from anyreduce._log import count, summarize
from anyreduce._rendezvous.rendezvous import Rendezvous


class Backend(abc.ABC):
    """The operations behind a Group. Subclasses write the underscored ones.

    Attributes:
        seconds: The time spent in collectives so far, waiting for other ranks included.
        roll_call: Where set, the ranks meet here before each collective. NCCL and Gloo cannot
            tell that a rank has raised, and NCCL not even that it has died.
    """

    def __init__(self, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size = rank, world_size
        self.closed = False
        self.seconds = 0.0
        self.roll_call: Rendezvous | None = None
        self._timeout = timeout
        self._lock = threading.RLock()
        self._failure: str | None = None
        self._pid = os.getpid()

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        require_reducible(tensor.dtype, op)
        self._run(f"all_reduce ({op}) of {describe(tensor)}", self._all_reduce, tensor, op)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        description = f"broadcast from rank {source} of {describe(tensor)}"
        self._run(description, self._broadcast, tensor, source)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        self._require_one_each(outputs, like=tensor)
        self._run(f"all_gather of {describe(tensor)}", self._all_gather, outputs, tensor)

    def barrier(self) -> None:
        self._run("barrier", self._barrier)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """After a failure the ranks are out of step, so the group stays failed."""
        self._require_usable()
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        """Mark the group as failed, and tell the other ranks why."""
        if self._failure is None and not self.closed and os.getpid() == self._pid:
            self._failure = str(error) if isinstance(error, CollectiveError) else summarize(error)
            self._report(error)
            if self.roll_call:
                self.roll_call.report(error)

    @contextlib.contextmanager
    def with_timeout(self, seconds: float | None) -> Iterator[None]:
        """Holds over shm or a roll call. However long it is, a death is still noticed at once."""
        timeout, self._timeout = self._timeout, seconds or self._timeout
        try:
            yield
        finally:
            self._timeout = timeout

    def close(self) -> None:
        # A forked child runs its parent's exit handlers, and must not end its parent's group.
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            self._close()

    @abc.abstractmethod
    def _all_reduce(self, tensor: Tensor, op: str) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, tensor: Tensor, source: int) -> None: ...

    @abc.abstractmethod
    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None: ...

    @abc.abstractmethod
    def _barrier(self) -> None: ...

    def _begin(self, description: str) -> None:  # noqa: B027
        """Called first in each collective. Ranks that agree give the same description."""

    def _report(self, error: BaseException) -> None:  # noqa: B027
        """Called once, when the group fails, to tell the other ranks."""

    def _close(self) -> None:  # noqa: B027
        """Called once, to free what the backend holds."""

    def _run(self, description: str, collective: Callable[..., None], *arguments: object) -> None:
        # Inference mode may write to any tensor: parameters, and those made in inference mode.
        with self._lock, torch.inference_mode():
            self._require_usable()
            try:  # As in guarded(), which would add a tenth to a small collective.
                started = time.perf_counter()
                if self.roll_call:
                    self._call_roll(self.roll_call, description)
                self._begin(description)
                collective(*arguments)
                self.seconds += time.perf_counter() - started
            except BaseException as error:
                self.fail(error)
                raise

    def _require_usable(self) -> None:
        if self._failure is not None:
            raise CollectiveError(f"This group failed earlier, and stays failed. {self._failure}")
        if self.closed:
            raise CollectiveError("This group is closed. Open another with anyreduce.init().")
        if os.getpid() != self._pid:
            raise CollectiveError("A forked child cannot use its parent's group.")

    def _call_roll(self, rendezvous: Rendezvous, description: str) -> None:
        descriptions = rendezvous.gather(description, f"in {description}", self._timeout)
        if len(set(descriptions)) > 1:
            raise disagreement(dict(enumerate(descriptions)))

    def _require_one_each(self, tensors: Sequence[Tensor], like: Tensor) -> None:
        found = [describe(tensor) for tensor in tensors]
        if found != [describe(like)] * self.world_size:
            raise OptionError(
                f"This needs {self.world_size} tensors of {describe(like)}, one for each rank, "
                f"but was given {found}."
            )


class SingleRank(Backend):
    """Backend "none": a group of one."""

    def __init__(self) -> None:
        super().__init__(rank=0, world_size=1, timeout=math.inf)

    def __reduce__(self) -> tuple[type["SingleRank"], tuple[()]]:
        return SingleRank, ()  # Older Rays pickle a local Learner, and a lock cannot be.

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        pass

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        pass

    def _all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        outputs[0].copy_(tensor)

    def _barrier(self) -> None:
        pass


class Transfer(Protocol):
    """A send or receive that is under way."""

    def done(self) -> bool: ...

    def wait(self) -> int:
        """Returns the rank at the other end."""


class Transport(Backend):
    """The further operations that it takes to stand behind torch.distributed."""

    def reduce(self, tensor: Tensor, op: str, destination: int) -> None:
        require_reducible(tensor.dtype, op)
        description = f"reduce ({op}) to rank {destination} of {describe(tensor)}"
        self._run(description, lambda: self._reduce(tensor, op, keep=destination == self.rank))

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None:
        require_reducible(output.dtype, op)
        self._require_one_each(inputs, like=output)
        description = f"reduce_scatter ({op}) of {describe(output)}"
        self._run(description, self._reduce_scatter, output, inputs, op)

    def all_to_all(self, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Send inputs[r] to rank r, and fill outputs[r] from it. Sizes may differ, or be zero."""
        tensors = [*inputs, *outputs]
        dtypes = {describe_dtype(tensor) for tensor in tensors}
        if len(dtypes) != 1 or not len(inputs) == len(outputs) == self.world_size:
            raise OptionError(f"{name} needs one tensor for each rank, and all of one dtype.")

        def check_and_exchange() -> None:
            sizes = torch.tensor([tensor.numel() for tensor in tensors], device="cpu")
            table = sizes.new_empty(self.world_size, len(sizes))
            self._all_gather(table.unbind(), sizes)
            sent, expected = table[:, : self.world_size], table[:, self.world_size :].t()
            for sender, receiver in (sent != expected).nonzero().tolist():
                raise CollectiveError(
                    f"The ranks disagree in {name}: rank {sender} sends "
                    f"{count(int(sent[sender, receiver]), 'element')}, but rank {receiver} "
                    f"expects {int(expected[sender, receiver])}."
                )
            self._all_to_all(outputs, inputs, longest=int(sent.max()))

        self._run(f"{name} of {dtypes.pop()}", check_and_exchange)

    def check_peers(self) -> None:
        """Raise if a rank is known to be lost. It does not wait, and need not be able to tell."""

    @abc.abstractmethod
    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer: ...

    @abc.abstractmethod
    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer: ...

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        self._reduce(tensor, op, keep=True)

    @abc.abstractmethod
    def _reduce(self, tensor: Tensor, op: str, *, keep: bool) -> None:
        """Reduce over all ranks, and write the result into `tensor` if `keep`."""

    @abc.abstractmethod
    def _reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> None: ...

    @abc.abstractmethod
    def _all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], longest: int
    ) -> None:
        """`longest` is the most elements that any rank sends to any other."""
