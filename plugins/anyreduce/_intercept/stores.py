"""Cures torch's stores where they cannot start, or adds the fix to stock's own error.

It is installed in the middle of `import torch`, so it does not import torch at the top.
"""

import contextlib
import ctypes
import functools
import os
import socket
import sys
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from anyreduce._errors import OptionError
from anyreduce._log import add_advice, note_once
from anyreduce._patch import Stock
from anyreduce._process.job import EXITS_VARIABLE, has_exited, note_joining
from anyreduce._process.timeouts import POLL_INTERVAL
from anyreduce._rendezvous.monitor import start_thread
from anyreduce._rendezvous.rendezvous import require_not_exited
from anyreduce._rendezvous.sockets import LOOPBACK, describe_taken, listen
from anyreduce._table import Handler

_TCP_ARGUMENTS = (
    *("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers"),
    *("multi_tenant", "master_listen_fd", "use_libuv"),
)

_kept: object = None


def _init_tcp_store(stock: Stock, store: object, /, *args: Any, **kwargs: Any) -> None:
    call = dict(zip(_TCP_ARGUMENTS, args, strict=False), **kwargs)
    if not (isinstance(call.get("host_name"), str) and isinstance(call.get("port"), int)):
        return stock(store, *args, **kwargs)  # type: ignore[no-any-return]
    call["host_name"] = _reachable(call["host_name"])
    if not _is_our_launchers(call):
        return _start(functools.partial(stock, store), call)
    _start_for_launcher(functools.partial(stock, store), call)
    return keep_listening(store)


def _init_file_store(
    stock: Stock, store: object, /, file_name: Any, *args: Any, **kwargs: Any
) -> None:
    stock(store, _as_windows_opens_it(file_name), *args, **kwargs)


def keep_listening(store: object) -> None:
    """Keep the latest store open, as torchrun does its own.

    Where a script opens one group after another, a rank may reach it before rank 0 has let go.
    """
    global _kept
    _kept = store


def _explain_missing_launcher(stock: Stock, message: str) -> Any:
    error = stock(message)
    if "variable RANK" in message and "WORLD_SIZE" not in os.environ:
        add_advice(
            error,
            "This script expects a launcher, and was started without one. Use `anyreduce run "
            "-n 2 SCRIPT`, or -n 1 for one GPU. In an IDE or a notebook, set RANK=0, "
            "LOCAL_RANK=0, WORLD_SIZE=1, MASTER_ADDR=127.0.0.1 and MASTER_PORT=29500.",
        )
    return error


# The classes themselves, since torch's launcher makes stores in half a dozen places.
HANDLERS: dict[str, Handler] = {
    "TCPStore.__init__": _init_tcp_store,
    "_rendezvous_error": _explain_missing_launcher,
    **({"FileStore.__init__": _init_file_store} if sys.platform == "win32" else {}),
}


def _start(stock: Stock, call: dict[str, Any]) -> None:
    try:
        stock(**call)
    except RuntimeError as error:
        if "use_libuv was requested" in str(error) and call.get("use_libuv", True):
            if "RANK" not in os.environ:  # A rank's launcher has said it, if it is torch's.
                note_once("TCPStore uses its older server: torch was built without libuv")
            return _start(stock, call | {"use_libuv": False})
        is_ours = "master_listen_fd" in call or not 0 < call["port"] < 65536
        if call.get("is_master") and not is_ours and (taken := describe_taken(call["port"])):
            add_advice(error, f"{taken}. End that, or {_how_to_change(call['port'])}.")
        raise


def _how_to_change(port: int) -> str:
    if "torch.distributed.launcher.api" in sys.modules and "LOCAL_RANK" not in os.environ:
        return (
            "give the launcher another port: by --master-port or --rdzv-endpoint for torchrun, and "
            "--main_process_port for Accelerate"
        )
    if os.environ.get("MASTER_PORT", "").strip() == str(port):
        return "give MASTER_PORT another number. If the script sets that variable, change it there"
    return "change the port that the script gives as init_method, or to its TCPStore"


def _reachable(host: str) -> str:
    """Return loopback for this machine's own name, if that does not lead to this machine."""
    try:
        for family, kind, *_, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return host
        problem = "is no address of this machine"
    except (OSError, UnicodeError):
        problem = "cannot be looked up"
    if host in (socket.gethostname(), socket.getfqdn()):
        if os.environ.get("LOCAL_RANK", "0") == "0":
            note_once(f"using {LOOPBACK}, since this machine's name, {host!r}, {problem}")
        return LOOPBACK
    if host and problem == "cannot be looked up":  # A cluster may yet publish the name.
        note_once(
            f"{host!r} {problem}, and torch waits until it can. Use that host's IP address: in "
            "MASTER_ADDR or init_method, or in torchrun's --master-addr, and --local-addr there."
        )
    return host


def _is_our_launchers(call: dict[str, Any]) -> bool:
    """Whether the store is where `anyreduce run -n` has told all of its ranks to meet."""
    told = (os.environ.get(name) for name in ("MASTER_PORT", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    return (
        EXITS_VARIABLE in os.environ
        and call["host_name"] in (LOOPBACK, "localhost")
        and list(told) == [str(call["port"]), *[str(call.get("world_size"))] * 2]
    )


def _start_for_launcher(stock: Stock, call: dict[str, Any]) -> None:
    """Listen on loopback alone, and stop waiting for a rank that has ended."""
    from anyreduce._rendezvous.store import NO_LIBUV

    call["host_name"] = LOOPBACK
    if call["world_size"] > 1:
        note_joining()
    if call.get("is_master") and call.get("master_listen_fd") is None:
        with contextlib.suppress(OSError):  # An earlier store of this process may have the port.
            call["master_listen_fd"] = listen(call["port"], local=True).detach()
            call |= NO_LIBUV  # In older torch, that server takes no socket of ours.
    _, outcome = start_thread(lambda: _start(stock, call), "anyreduce-store")
    while not wait([outcome], POLL_INTERVAL).done:
        require_not_exited(range(call["world_size"]), has_exited)
    outcome.result()


def _as_windows_opens_it(name: Any) -> Any:
    """torch passes UTF-8 where Windows reads its own code page, and then waits for the file."""
    if sys.platform != "win32" or not isinstance(name, str) or name.isascii():
        return name
    with contextlib.suppress(UnicodeError):
        return name.encode("mbcs")
    Path(name).touch()  # Only what exists has a short name.
    short = ctypes.create_unicode_buffer(32768)
    if ctypes.windll.kernel32.GetShortPathNameW(name, short, len(short)) and short.value.isascii():
        return short.value
    raise OptionError(
        f"torch cannot open {name}, since its path is not ASCII.\nUse a folder such as C:\\temp. "
        "If the script takes the temporary folder, set TMP and TEMP to that one."
    )
