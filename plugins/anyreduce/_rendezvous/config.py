"""Where a rank finds rank 0, and the token that it must show there."""

import dataclasses
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from anyreduce._errors import CollectiveError
from anyreduce._log import descriptor_advice
from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._rendezvous.deadline import Deadline
from anyreduce._rendezvous.sockets import LOOPBACK, listen

if TYPE_CHECKING:
    from torch.distributed import Store

# A group's `names` are the global ranks of its members, by which errors call them.
WHOLE_JOB: Sequence[int] = range(sys.maxsize)


@dataclasses.dataclass(frozen=True)
class RendezvousConfig:
    rank: int
    world_size: int
    address: str  # Of rank 0. LOOPBACK says that every rank is on its host.
    port: int
    token: str = dataclasses.field(repr=False)
    listener: socket.socket | None = None  # Rank 0's, where it is open already.
    starter: int | None = None  # The process id of rank 0, where that has started the others.
    has_exited: Callable[[int], bool] | None = None  # What the launcher knows of a rank.
    names: Sequence[int] = WHOLE_JOB

    @classmethod
    def listening(cls, world_size: int, address: str) -> "RendezvousConfig":
        """Make rank 0's config, with a fresh token and an open listener that holds the port."""
        listener = listen(0, local=address == LOOPBACK)
        return cls(0, world_size, address, listener.getsockname()[1], new_token(), listener)

    @classmethod
    def through_store(
        cls,
        store: "Store",
        rank: int,
        world_size: int,
        address: str,
        secret: str,
        timeout: float,
        names: Sequence[int] = WHOLE_JOB,
    ) -> "RendezvousConfig":
        """Share rank 0's config through a store. `secret` is the part of the token not in it."""
        # A store can outlive a group, so each rendezvous has a key of its own.
        key = f"anyreduce/config/{store.add(f'anyreduce/rounds/{rank}', 1)}"
        if rank == 0:
            own = cls.listening(world_size, address)
            store.set(key, f"{own.port} {own.token}")
            return dataclasses.replace(own, token=own.token + secret, names=names)
        deadline = Deadline(timeout, "to join")
        while not store.check([key]):
            deadline.check([names[0]])
            time.sleep(POLL_INTERVAL / 10)
        port, token = store.get(key).decode().split()
        return cls(rank, world_size, address, int(port), token + secret, names=names)

    def for_rank(self, rank: int) -> "RendezvousConfig":
        return dataclasses.replace(self, rank=rank, listener=None)

    def open_listener(self) -> socket.socket:
        try:
            return self.listener or listen(self.port, local=self.address == LOOPBACK)
        except OSError as error:
            if descriptor_advice(error):
                raise
            raise CollectiveError(
                f"Rank 0 cannot listen on port {self.port}: {error.strerror}.\n"
                "Another job may be using it. Give this one a MASTER_PORT of its own, or change "
                "the launcher's option that sets that variable."
            ) from error


def new_token() -> str:
    return os.urandom(16).hex()  # Not by `secrets`, which a served script may have a file of.
