"""Calls into torch that cannot be interrupted, and that a lost rank can stall.

torch's store waits for ever if rank 0 is frozen. Gloo, as it starts, waits for a dead rank.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from anyreduce._errors import CollectiveError
from anyreduce._net.patience import GRACE_FOR_NEWS, SLICE

T = TypeVar("T")


def watch(call: Callable[[], T], timeout: float, check_peers: Callable[[], None]) -> T:
    """Run `call` on a thread, which is left behind if a peer is lost or the time is up."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    # Last of all waits, since those inside the call can name the rank.
    deadline = time.monotonic() + timeout + GRACE_FOR_NEWS + 1
    thread = threading.Thread(target=run, name="anyreduce-opening", daemon=True)
    thread.start()
    while True:
        thread.join(SLICE)
        if not thread.is_alive():
            return outcome.result()
        check_peers()
        if time.monotonic() > deadline:
            raise no_answer(timeout)


def no_answer(timeout: float) -> CollectiveError:
    return CollectiveError(
        f"Gave up on opening a group after {timeout:g} s.\nSee what rank 0 is doing, since it "
        "keeps torch's store, and then the others. If one is only slow, give a longer timeout."
    )
