"""The variables that torchrun, and launchers that imitate it, give each rank, and its token."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import platformdirs
import psutil

from anyreduce._errors import OptionError
from anyreduce._log import summarize
from anyreduce._process.job import has_exited
from anyreduce._rendezvous.config import RendezvousConfig, new_token
from anyreduce._rendezvous.sockets import LOOPBACK, reserve_port

TOKEN_VARIABLE = "ANYREDUCE_TOKEN"
STARTER_VARIABLE = "ANYREDUCE_STARTER"
_GIVE_A_TOKEN = "Give all ranks the same secret in ANYREDUCE_TOKEN."
_FIX = "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT for each rank, or none of them."


def variables_for_ranks(world_size: int) -> list[dict[str, str]]:
    """Return the variables for each rank of a new job on this host."""
    if "RANK" in os.environ and (outer := read_integer("WORLD_SIZE", default=1)) > 1:
        raise OptionError(
            f"This process is already one of {outer} ranks, and each would start {world_size} "
            "more.\nUse one launcher only, or unset RANK and WORLD_SIZE."
        )
    port = reserve_port()
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size),
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": f"anyreduce-{port}",  # Lightning starts no ranks if it sees this.
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        TOKEN_VARIABLE: new_token(),
    }
    if world_size > 1 and "OMP_NUM_THREADS" not in os.environ:  # Or each would take every core.
        shared["OMP_NUM_THREADS"] = max(usable_cores() // world_size, 1)
    return [
        {name: str(value) for name, value in shared.items()}
        | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
        for rank in range(world_size)
    ]


def read_ranks() -> tuple[int, int, int]:
    """Return this process's rank, its local rank, and the number of ranks."""
    rank = read_integer("RANK", default=0)
    world_size = read_integer("WORLD_SIZE", default=None if rank else 1)
    if world_size > 1:
        rank = read_integer("RANK")
    if rank >= world_size:
        raise OptionError(
            f"RANK={rank} does not fit WORLD_SIZE={world_size}: ranks count from 0.\n{_FIX}"
        )
    return rank, read_integer("LOCAL_RANK", default=rank), world_size


def config_from_environment(rank: int, world_size: int, timeout: float) -> RendezvousConfig:
    local_world_size = read_integer("LOCAL_WORLD_SIZE", default=0)
    address, port = _text("MASTER_ADDR"), read_integer("MASTER_PORT")
    if not 0 < port < 65536:
        raise OptionError(f"MASTER_PORT={port} is not a port. Use a number from 1 to 65535.")
    return config_from_address(rank, world_size, address, port, local_world_size, timeout)


def is_launched_as(rank: int, world_size: int) -> bool:
    """The launcher's ranks say nothing about a group that the script has numbered itself."""
    return (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) == (str(rank), str(world_size))


def job_token(*, on_one_host: bool = False) -> str:
    """Return the launcher's token, if any. With none, ranks `on_one_host` use their user's."""
    return os.environ.get(TOKEN_VARIABLE, "").strip() or (users_secret() if on_one_host else "")


def config_from_address(
    rank: int, world_size: int, address: str, port: int, local_world_size: int, timeout: float
) -> RendezvousConfig:
    """Make the config of a rank whose launcher named `address` and `port`.

    `local_world_size` is 0 where the launcher did not say how many ranks are on this host.
    """
    names_loopback = address in (LOOPBACK, "localhost", "::1")
    host = address
    if local_world_size == world_size or (names_loopback and not local_world_size):
        host = LOOPBACK
    elif names_loopback:
        host = "localhost"  # The same place, but rank 0 must listen for other hosts too.
    token = job_token(on_one_host=host == LOOPBACK)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        starter = read_integer(STARTER_VARIABLE, default=0) or None
        exits = has_exited if is_launched_as(rank, world_size) else None
        return RendezvousConfig(rank, world_size, host, port, token, None, starter, exits)

    # torchrun's own store has the port. Imported here, since our launcher needs no torch.
    import torch.distributed as dist

    from anyreduce._rendezvous.store import join_store

    store = join_store(address, port, timeout)
    attempt = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
    return RendezvousConfig.through_store(attempt, rank, world_size, host, token, timeout)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, allowed or 1)


def _text(variable: str) -> str:
    if text := os.environ.get(variable, "").strip():
        return text
    raise OptionError(f"This process is one of several ranks, but {variable} is not set.\n{_FIX}")


def read_integer(variable: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(variable, "").strip():
        return default
    text = _text(variable)
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise OptionError(f"{variable}={text} is not a whole number.\n{_FIX}")
    return int(text)


def users_secret() -> str:
    """Return the token of ranks that no launcher has given one. Only this user can read it."""
    try:
        if not os.path.lexists(folder := _secrets_folder()):
            _create_secret(folder)
        status = folder.lstat()
        if sys.platform != "win32" and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise OptionError(
                f"{folder} should hold a secret for this user's ranks, but another user owns it or "
                f"can open it.\n{_GIVE_A_TOKEN} Or delete that folder."
            )
        return (folder / "secret").read_bytes().hex()
    except OSError as error:
        raise OptionError(
            f"The ranks cannot keep a secret: {summarize(error)}\n{_GIVE_A_TOKEN}"
        ) from error


def _secrets_folder() -> Path:
    # A container's user may have no home.
    if sys.platform != "win32" and not os.access(os.path.expanduser("~"), os.W_OK):
        return Path(tempfile.gettempdir(), f"anyreduce-token-{os.geteuid()}")
    return platformdirs.user_state_path("anyreduce", appauthor=False) / "token"


def _create_secret(folder: Path) -> None:
    """Ranks start together. A folder is renamed whole, and never over one that has a file."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        (draft / "secret").write_text(new_token())
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.exists():
            raise
