"""The interface of a backend, and the checks that all backends share."""

import abc
import contextlib
import contextvars
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from anyreduce._backends.aliasing import apart_from, writable
from anyreduce._backends.arithmetic import require_reducible
from anyreduce._backends.background import CallQueue
from anyreduce._backends.call import Call
from anyreduce._backends.descriptions import describe, describe_dtype, describe_sparse, disagreement
from anyreduce._backends.library import HOST, empty
from anyreduce._backends.locations import describe_location
from anyreduce._backends.premultiplied import Factor, require_scalable, sum_premultiplied
from anyreduce._backends.sparse import reduce_sparse, require_sparse_op
from anyreduce._backends.streams import refuse_capture, tensors_in
from anyreduce._backends.timing import Timesheet, is_profiling, span
from anyreduce._backends.transfers import Transfer, UnwaitedSends
from anyreduce._compiling import never_compiled
from anyreduce._errors import BackendError, CollectiveError, OptionError, restated
from anyreduce._log import count, summarize
from anyreduce._rendezvous.config import WHOLE_JOB
from anyreduce._rendezvous.deadline import timeout_of_call
from anyreduce._rendezvous.monitor import PeerMonitor, describe_failure
from anyreduce._rendezvous.rendezvous import Rendezvous

if TYPE_CHECKING:
    from torch.distributed import Store

# For another thread to leave its collective, once the group has been closed.
_INTERRUPT_TIMEOUT = 2.0
_InferenceMode = torch._C._InferenceMode  # torch.inference_mode() is twice as slow to enter.


class BackendContext(NamedTuple):
    """What a backend is opened with."""

    rendezvous: Rendezvous
    device: torch.device
    reduction: str
    store: "Store | None"  # None without torch.distributed.
    hosts: Sequence[Sequence[int]] = ()  # The ranks on each, for a hierarchical reduction.


class _Collective(NamedTuple):
    """A call whose arguments have been checked."""

    description: str
    function: Callable[..., None]
    arguments: tuple[object, ...]


_gathered = contextvars.ContextVar[list[_Collective] | None]("gathered", default=None)


@never_compiled("all_reduce", "broadcast", "all_gather", "barrier")
class Backend(abc.ABC):
    """The collectives behind a Group. The public methods check arguments, and take the lock.

    A subclass writes the four abstract methods, which are enough for DDP. The rest serve other
    calls to torch.distributed, and raise until they are overridden.

    Where Gloo leaves autograd's version counter alone, so do we, by writing through `.data`.

    Attributes:
        names: The global rank of each member, by which errors call it.
        at_exit: Whether it is being closed because the program ends.
        timeout: How long a call waits for another rank, unless it has a timeout of its own.
        subgroups: Those that torch.distributed has made from this group.
        seconds: The time spent in collectives so far, waiting for other ranks included.
        monitor: The rendezvous' monitor if that was kept open, and otherwise one with no peers.
        queue: The calls that `start` has made, which any blocking call first waits for.
        timesheet: Where the time of each call is entered, under `anyreduce run --stats`.
        chunk_bytes: The most that it moves at a time, if it moves tensors in chunks.
    """

    is_default_group: ClassVar[bool] = False  # Whether it calls init_process_group() itself.

    def __init__(
        self, rank: int, world_size: int, timeout: float, names: Sequence[int] = WHOLE_JOB
    ) -> None:
        self.rank, self.world_size, self.names = rank, world_size, names
        self.closed = self.at_exit = False
        self.timeout, self.seconds = timeout, 0.0
        self.subgroups: weakref.WeakSet[Backend] = weakref.WeakSet()
        self.monitor = PeerMonitor(rank, names)
        self._unwaited_sends = UnwaitedSends()
        self._monitors_calls = False
        self._lock = threading.RLock()
        self.queue = CallQueue(self, self._lock)
        self.timesheet: Timesheet | None = None
        self.chunk_bytes = 1 << 20
        self._failure: CollectiveError | None = None
        self._pid = os.getpid()

    def all_reduce(
        self, tensor: Tensor, op: str, contents: str = "", factor: Factor | None = None
    ) -> None:
        """`contents` says what a buffer holds, for the ranks to compare with the rest.

        In each reduction, a `factor` first multiplies this rank's values.
        """
        require_reducible(tensor.dtype, op)
        description = f"all_reduce ({op}) of {describe(tensor, contents)}"
        tensor = self._output(tensor).data
        if factor is None:
            self._run(description, self._all_reduce, tensor, op)
        else:
            self._run_premultiplied(
                description, lambda parts: self._all_reduce(parts[0], op), tensor, [tensor], factor
            )

    def all_reduce_sparse(self, tensor: Tensor, op: str) -> None:
        require_reducible(tensor.dtype, op)
        require_sparse_op(op)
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

    def reduce(
        self, tensor: Tensor, op: str, destination: int, factor: Factor | None = None
    ) -> None:
        require_reducible(tensor.dtype, op)
        description = f"reduce ({op}) to rank {self.names[destination]} of {describe(tensor)}"
        keep = destination == self.rank
        tensor = self._output(tensor).data if keep else tensor
        if factor is None:
            self._run(description, self._reduce, tensor, op, keep)
        else:
            self._run_premultiplied(
                description,
                lambda parts: self._reduce(parts[0], op, keep),
                tensor if keep else None,
                [tensor],
                factor,
            )

    def reduce_scatter(
        self, output: Tensor, inputs: Sequence[Tensor], op: str, factor: Factor | None = None
    ) -> None:
        require_reducible(output.dtype, op)
        self._require_one_each(inputs, like=output)
        description = f"reduce_scatter ({op}) of {describe(output)}"
        output = self._output(output)

        def scatter(output: Tensor, inputs: Sequence[Tensor]) -> None:
            self._reduce_scatter(output, apart_from([output], inputs), op)

        if factor is None:
            self._run(description, scatter, output, inputs)
        else:
            self._run_premultiplied(
                description,
                lambda parts: self._reduce_scatter(parts[0], parts, op),
                output,
                inputs,
                factor,
            )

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

    def start(self, make_calls: Callable[[], object]) -> Call:
        """Queue the collectives that `make_calls` makes of this group, and return at once.

        Their arguments are checked here, so a bad one leaves the group usable.
        """
        earlier = _gathered.set(collectives := list[_Collective]())
        try:
            make_calls()
        finally:
            _gathered.reset(earlier)

        def work() -> None:
            for collective in collectives:
                self._execute(*collective)

        tensors = tensors_in([collective.arguments for collective in collectives])
        name = ", ".join(collective.description for collective in collectives)
        if self.queue.last is None and self._lock.acquire(blocking=False):
            try:
                self._leave_callers_streams()
            finally:
                self._lock.release()
        return self.queue.put(name, work, tensors)

    def send(self, tensor: Tensor, destination: int, tag: int) -> Transfer:
        self._unsupported("send")

    def receive(self, tensor: Tensor, source: int | None, tag: int) -> Transfer:
        self._unsupported("recv")

    def new_group(
        self, store: "Store", rank: int, names: Sequence[int], timeout: float
    ) -> "Backend":
        self._unsupported("new_group")

    def monitor_calls(self) -> None:
        """Compare each later call over the monitor first, and report a failure there.

        NCCL and Gloo cannot tell that a rank has raised, and NCCL not even that it has died.
        """
        self._monitors_calls = True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Fail the group for good if the block raises, since the ranks are then out of step."""
        self.require_usable()
        try:
            yield
        except BaseException as error:
            self._raise(error)

    def fail(self, error: BaseException) -> None:
        """Mark the group as failed, and tell the other ranks why."""
        if self._failure is None and not self.closed and os.getpid() == self._pid:
            is_ours = isinstance(error, CollectiveError)
            self._failure = restated(error, str(error) if is_ours else summarize(error))
            self._report(error)
            if self._monitors_calls:
                self.monitor.report(error)

    def require_usable(self) -> None:
        if failure := self._failure:
            raise restated(failure, f"This group failed earlier, and stays failed. {failure}")
        if self.closed:
            raise CollectiveError("This group is closed. Open another with anyreduce.init().")
        if os.getpid() != self._pid:
            raise CollectiveError("A forked child cannot use its parent's group.")

    def family(self) -> list["Backend"]:
        """Return this group, its subgroups, and theirs."""
        return [self, *(each for subgroup in self.subgroups for each in subgroup.family())]

    def explain_leaving(self, cause: BaseException) -> None:
        """Have the ranks that wait for this one raise `cause`, once it has closed the group."""
        for backend in self.family():
            backend.monitor.cause_of_leaving = describe_failure(self.names[self.rank], cause)

    def closes_cleanly(self) -> bool:
        """Whether a close now is to finish what is under way: no exception is making it."""
        return not self.monitor.cause_of_leaving and self._is_ours_to_close()

    def close(self) -> None:
        try:
            if self.closes_cleanly():
                family = [each for each in self.family() if not each.closed]
                for backend in family:
                    backend.queue.finish_own_calls()
                if senders := [each for each in family if each._has_sends_to_finish()]:
                    for backend in family:
                        backend._announce_closing()
                    for backend in senders:
                        backend._unwaited_sends.finish()
        finally:
            self.abort()

    def abort(self) -> None:
        """Close the group, without waiting for the calls that are under way."""
        if not self._is_ours_to_close():
            return
        self.closed = True
        if not (idle := self._lock.acquire(blocking=False)):
            self._interrupt()
            idle = self._lock.acquire(timeout=_INTERRUPT_TIMEOUT)
        if idle:
            self._lock.release()
        self.queue.close(_INTERRUPT_TIMEOUT if idle else 0)
        self._close()
        if self.timesheet:
            self.timesheet.save()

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

    def _compare_calls(self, description: str) -> None:  # noqa: B027
        """Called first in each collective, to check that all ranks give the same description."""

    def _first_wait(self) -> float:
        """Return how long the last collective waited, after `_compare_calls`, for ranks to come."""
        return 0.0

    def _leave_callers_streams(self) -> None:  # noqa: B027
        """Called before a background call, which must not wait for the caller's later work."""

    def _has_sends_to_finish(self) -> bool:
        return bool(self._unwaited_sends) and self._failure is None

    def _announce_closing(self) -> None:
        """Called before a close waits for sends, so that no peer waits for more than those."""
        self.monitor.close()

    def _report(self, error: BaseException) -> None:  # noqa: B027
        """Called once, when the group fails, to tell the other ranks."""

    def _interrupt(self) -> None:
        """Called when the group is closed while another thread waits in it, to end that wait."""
        self.monitor.close()

    def _close(self) -> None:  # noqa: B027
        """Called once, to free what the backend holds."""

    def _run(self, description: str, function: Callable[..., None], *arguments: object) -> None:
        # One rank needs no host, and NCCL can be captured.
        if self.world_size > 1 and not self.is_default_group and torch.cuda.is_initialized():
            refuse_capture(tensors_in(arguments))
        if (gathered := _gathered.get()) is not None:
            gathered.append(_Collective(description, function, arguments))
        elif self.queue.admits_at_once() and not is_profiling():
            self._execute(description, function, arguments)
        else:
            with span(description), self.queue.turn():
                self._execute(description, function, arguments)

    def _run_premultiplied(
        self,
        description: str,
        sum_into_first: Callable[[list[Tensor]], None],
        output: Tensor | None,
        inputs: Sequence[Tensor],
        factor: Factor,
    ) -> None:
        require_scalable(inputs[0], factor)
        description = f"premultiplied {description}"
        self._run(description, sum_premultiplied, sum_into_first, output, inputs, factor)

    def _execute(
        self, description: str, function: Callable[..., None], arguments: tuple[object, ...]
    ) -> None:
        # Inference mode may write to any tensor: parameters, and those made in inference mode.
        with self._lock, _InferenceMode(True):
            self.require_usable()
            try:  # As in guarded(), which would add a tenth to a small collective.
                if timesheet := self.timesheet:
                    timesheet.wait_for_gpus(tensors_in(arguments))
                started = time.perf_counter()
                if self._monitors_calls:
                    self._compare_over_monitor(description)
                else:
                    self._compare_calls(description)
                compared = time.perf_counter()
                function(*arguments)
                self.seconds += (seconds := time.perf_counter() - started)
            except BaseException as error:
                self._raise(error)
            if timesheet:
                timesheet.enter(seconds, waiting=compared - started + self._first_wait())

    def _raise(self, error: BaseException) -> NoReturn:
        if self.closed and isinstance(error, Exception):
            raise CollectiveError(
                "This group was closed while a call was waiting in it.\n"
                "Let other threads finish their collectives before the group is closed."
            ) from error
        self.fail(error)
        raise error

    def _output(self, tensor: Tensor) -> Tensor:
        return writable(tensor) if self.world_size > 1 else tensor

    def _is_ours_to_close(self) -> bool:
        # A forked child runs its parent's exit handlers, and must not end its parent's group.
        return not self.closed and os.getpid() == self._pid

    def _unsupported(self, operation: str) -> NoReturn:
        raise BackendError(f"{type(self).__name__} has no {operation}. Use another backend.")

    def _compare_over_monitor(self, description: str) -> None:
        def gather(text: str) -> list[str]:
            return self.monitor.gather(text, f"in {description}", timeout_of_call(self.timeout))

        if len(set(descriptions := gather(description))) > 1:
            raise disagreement(self.names, descriptions, gather(describe_location()))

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


Alone = SingleRank  # Its name in pickles from release 0.1.0.
