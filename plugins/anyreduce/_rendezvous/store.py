"""The key-value store that torch.distributed needs before it can open a group."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

from anyreduce._rendezvous.rendezvous import Rendezvous
from anyreduce._rendezvous.sockets import LOOPBACK, listen

# Windows builds have no libuv, yet ask for it by default. From 2.16 there is nothing else.
_HAS_OLDER_STORE = TorchVersion(torch.__version__) < "2.16"
NO_LIBUV: dict[str, Any] = {"use_libuv": False} if _HAS_OLDER_STORE else {}


def _host_store(timeout: float, *, local: bool) -> "dist.TCPStore":
    # Given only an address, a TCPStore listens on every interface.
    listener = listen(0, local=local)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        **NO_LIBUV,
    )


def join_store(address: str, port: int, timeout: float) -> "dist.TCPStore":
    return dist.TCPStore(address, port, timeout=timedelta(seconds=timeout), **NO_LIBUV)


def shared_store(rendezvous: Rendezvous, *, local: bool) -> "dist.TCPStore":
    """Start a store on rank 0, and connect every other rank to it."""
    hosted = _host_store(rendezvous.timeout, local=local) if rendezvous.rank == 0 else None
    port = rendezvous.gather(hosted and hosted.port)[0]
    address = LOOPBACK if local else rendezvous.address
    timeout = rendezvous.timeout
    store = hosted or rendezvous.monitor.run(lambda: join_store(address, port, timeout), timeout)
    rendezvous.gather()  # Or a rank 0 with little to do could exit before the others connect.
    return store
