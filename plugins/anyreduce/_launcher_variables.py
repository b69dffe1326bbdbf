"""Reads the variables that torchrun, and launchers that imitate it, give each rank."""

import os

import torch.distributed as dist

from anyreduce._backends.store import join_store
from anyreduce._errors import OptionError
from anyreduce._net.invitation import Invitation
from anyreduce._net.sockets import LOOPBACK

TOKEN_VARIABLE = "ANYREDUCE_TOKEN"
STARTER_VARIABLE = "ANYREDUCE_STARTER"
_FIX = "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each rank, or none of them."


def read_ranks() -> tuple[int, int, int]:
    """This process's rank, its local rank, and the number of ranks."""
    rank = _integer("RANK", default=0)
    world_size = _integer("WORLD_SIZE", default=None if rank else 1)
    if world_size > 1:
        rank = _integer("RANK")
    if rank >= world_size:
        raise OptionError(
            f"RANK={rank} does not fit WORLD_SIZE={world_size}: ranks count from 0.\n{_FIX}"
        )
    return rank, _integer("LOCAL_RANK", default=rank), world_size


def read_invitation(rank: int, world_size: int, timeout: float) -> Invitation:
    address, port = _text("MASTER_ADDR"), _integer("MASTER_PORT")
    if not 0 < port < 65536:
        raise OptionError(f"MASTER_PORT={port} is not a port. Use a number from 1 to 65535.")
    local_world_size = _integer("LOCAL_WORLD_SIZE", default=0)
    return invite(rank, world_size, address, port, local_world_size, timeout)


def job_token() -> str:
    """The launcher's token. Ranks that were started by hand may have none."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def invite(
    rank: int, world_size: int, address: str, port: int, local_world_size: int, timeout: float
) -> Invitation:
    """The invitation for a rank whose launcher named `address` and `port`.

    `local_world_size` is 0 where the launcher did not say how many ranks are on this host.
    """
    names_loopback = address in (LOOPBACK, "localhost", "::1")
    host, token = address, job_token()
    if local_world_size == world_size or (names_loopback and not local_world_size):
        host = LOOPBACK
    elif names_loopback:
        host = "localhost"  # The same place, but rank 0 must listen for other hosts too.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        starter = _integer(STARTER_VARIABLE, default=0) or None
        return Invitation(rank, world_size, host, port, token, starter=starter)

    # torchrun's own store has the port.
    store = join_store(address, port, timeout)
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    return Invitation.through_store(attempt, rank, world_size, host, token, timeout)


def _text(variable: str) -> str:
    if text := os.environ.get(variable, "").strip():
        return text
    raise OptionError(f"This process is one of several ranks, but {variable} is not set.\n{_FIX}")


def _integer(variable: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(variable, "").strip():
        return default
    text = _text(variable)
    if not text.isdecimal():
        raise OptionError(f"{variable}={text} is not a whole number.\n{_FIX}")
    return int(text)
