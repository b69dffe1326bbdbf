"""Sends and receives that are under way."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from anyreduce._log import log


class Transfer(NamedTuple):
    """A send or receive. `wait` returns the rank at the other end."""

    done: Callable[[], bool]
    wait: Callable[[], int]


class UnwaitedSends(dict["Future[Any]", Callable[[], int]]):
    """The sends that have not ended well, and for which nothing has begun to wait."""

    def add(self, sent: "Future[Any]", wait: Callable[[], int]) -> Transfer:
        def take_over() -> int:
            self.pop(sent, None)
            return wait()

        self[sent] = wait
        sent.add_done_callback(lambda _: sent.exception() or self.pop(sent, None))
        return Transfer(sent.done, take_over)

    def finish(self) -> None:
        try:
            for wait in self.copy().values():
                wait()
        except Exception as error:
            log.warning("anyreduce: a send that nothing waited for has failed. %s", error)
