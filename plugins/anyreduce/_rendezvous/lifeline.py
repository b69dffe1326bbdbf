"""The start-up connections, kept open, for what NCCL and Gloo cannot do."""

import math
import threading

from anyreduce._errors import CollectiveError
from anyreduce._process.shutdown import exit_after_grace
from anyreduce._rendezvous.deadline import POLL_INTERVAL
from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK


class Lifeline:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._reading = threading.Lock()
        self._closed, self._spared = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="anyreduce-lifeline", daemon=True)

    def end_with_the_job(self) -> None:
        """From now on, end this process when another rank has failed, or rank 0 has died."""
        self._watcher.start()

    def spare(self, spared: bool) -> None:
        """While this holds, the process is not ended."""
        (self._spared.set if spared else self._spared.clear)()

    def wait_for_all(self) -> None:
        """A barrier with no timeout. A death is still noticed at once."""
        with self._reading:
            self._rendezvous.gather(doing="at a barrier", timeout=math.inf)

    def report(self, error: BaseException) -> None:
        self._rendezvous.report(error)

    def close(self) -> None:
        self._closed.set()
        self._spared.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        # On one host, a launcher watches the others, and can tell a crash from os._exit(0).
        deaths = self._rendezvous.rank != 0 or self._rendezvous.address != LOOPBACK
        while not self._closed.wait(POLL_INTERVAL):
            if not self._reading.acquire(blocking=False):
                continue
            try:
                self._rendezvous.check(deaths=deaths)
            except CollectiveError as error:
                failure = error
                break
            finally:
                self._reading.release()
        else:
            return
        self.report(failure)  # The other ranks hear only from rank 0.
        exit_after_grace(str(failure), self._spared)
