"""Calls into torch that cannot be interrupted, and that a lost rank can stall.

torch's store waits for ever if rank 0 is frozen. Gloo, as it starts, waits for a dead rank.
"""

import atexit
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from anyreduce._errors import CollectiveError
from anyreduce._rendezvous.deadline import POLL_INTERVAL, REPORT_DELAY

T = TypeVar("T")

# A socket of torch's can tell of a death before ours tell whose it was.
_NEWS_OF_A_DEATH = 1.0
_RANK_0_EXITS = 5.0


def watch(call: Callable[[], T], rank: int, timeout: float, check_peers: Callable[[], None]) -> T:
    """Run `call` on a thread, which is left behind if a peer is lost or the time is up."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    started = time.monotonic()
    thread = threading.Thread(target=run, name="anyreduce-opening", daemon=True)
    thread.start()
    try:
        thread.join(POLL_INTERVAL)
        while thread.is_alive():
            check_peers()
            # Last of all waits, since those inside the call can name the rank.
            if time.monotonic() - started > timeout + REPORT_DELAY + 1:
                raise _no_answer(timeout)
            thread.join(POLL_INTERVAL)
    except BaseException:
        # The call ends when rank 0 exits. If this Python is shutting down by then, it aborts.
        if rank:
            atexit.register(thread.join, _RANK_0_EXITS)
        raise
    if isinstance(error := outcome.exception(), OSError | RuntimeError):
        raise_if_a_rank_is_to_blame(error, started, timeout, check_peers)
    return outcome.result()


def raise_if_a_rank_is_to_blame(
    error: Exception, started: float, timeout: float, check_peers: Callable[[], None]
) -> None:
    """To the system or to a library, a lost rank looks like any other fault."""
    if time.monotonic() - started >= timeout:
        if isinstance(error, CollectiveError):
            raise error
        raise _no_answer(timeout) from error
    deadline = time.monotonic() + _NEWS_OF_A_DEATH
    while time.monotonic() < deadline:
        check_peers()
        time.sleep(POLL_INTERVAL / 4)


def _no_answer(timeout: float) -> CollectiveError:
    return CollectiveError(
        f"Gave up on opening a group after {timeout:g} s.\nSee what rank 0 is doing, since it "
        "keeps torch's store, and then the others. If one is only slow, give a longer timeout."
    )
