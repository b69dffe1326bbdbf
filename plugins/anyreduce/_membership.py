"""One rank's place in an open group: what it holds, and how it leaves."""

import atexit
import contextlib
import weakref

import torch.distributed as dist

from anyreduce._backends.base import Backend
from anyreduce._errors import CollectiveError
from anyreduce._process.shutdown import uncaught_error
from anyreduce._rendezvous.connections import blame
from anyreduce._rendezvous.lifeline import Lifeline


class Membership:
    """What lies behind a Group. The adapters need more of it than users are promised.

    Attributes:
        cleanup: Closed when this rank leaves.
        lifeline: Where set, it is told why this rank leaves.
    """

    def __init__(
        self, collectives: Backend, cleanup: contextlib.ExitStack, *, is_default_group: bool
    ) -> None:
        self.collectives, self.cleanup = collectives, cleanup
        self.lifeline: Lifeline | None = None
        self._parting_cause: BaseException | None = None
        self._default_group = weakref.ref(dist.group.WORLD) if is_default_group else None
        if collectives.world_size > 1:
            atexit.register(self._leave_at_exit)

    @property
    def is_open(self) -> bool:
        opened = self._default_group
        destroyed = opened and not (dist.is_initialized() and dist.group.WORLD is opened())
        return not (destroyed or self.collectives.closed)

    def leave(self, cause: BaseException | None = None) -> None:
        """The other ranks are told the `cause`, or they would only see this one go."""
        atexit.unregister(self._leave_at_exit)
        if cause is not None:
            self.collectives.fail(cause)
            if self.lifeline:
                self.lifeline.report(cause)
        with self.cleanup:
            self.collectives.close()

    def leave_with(self, ending: contextlib.ExitStack) -> None:
        """Leave when `ending` closes, and not in an exit handler of our own."""
        atexit.unregister(self._leave_at_exit)
        ending.callback(self._leave_at_exit)

    def note_failure(self, cause: BaseException | None) -> None:
        """This rank's run has ended with `cause`, or with None, a new one begins.

        The program may catch it and exit quietly, so the ranks that are still running are told
        then. Those that have failed too are not stuck, and are left to the program.
        """
        # Without the traceback, whose frames would keep a model's memory after running out of it.
        self._parting_cause = cause and CollectiveError(blame(self.collectives.rank, cause))
        if self.lifeline:
            self.lifeline.spare(cause is not None)

    def _leave_at_exit(self) -> None:
        self.leave(uncaught_error() or self._parting_cause)
