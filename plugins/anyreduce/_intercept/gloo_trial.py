"""Finds out whether stock Gloo works for this rank, with a child process only where it must."""

import contextlib
import os
import socket
import sys

import torch

from anyreduce._backends.registry import STOCK_GLOO
from anyreduce._c10d.stand_ins import why_gloo_cannot_start
from anyreduce._devices.discovery import built_with, count_gpus, this_machine
from anyreduce._facts import RankFacts
from anyreduce._init.probe import cache
from anyreduce._init.probe.runner import probe_timeout, run_probe
from anyreduce._log import summarize
from anyreduce._torch.table import DEEPSPEEDS_COPIES

_CONNECT_TIMEOUT = 2.0


def fault_of_gloo(*, with_peers: bool, on_gpus: bool) -> str | None:
    return (
        why_gloo_cannot_start()
        or (_fault_of_own_address() if with_peers else None)
        or (_fault_on_gpus() if on_gpus and count_gpus() else None)
    )


def _fault_of_own_address() -> str | None:
    """Gloo listens on the first usable address of the host's name, which a firewall may close."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    with contextlib.suppress(OSError, UnicodeError):  # Then Gloo takes loopback.
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), 0):
            with contextlib.suppress(OSError), socket.create_server(address, family=family) as own:
                try:
                    socket.create_connection(own.getsockname()[:2], _CONNECT_TIMEOUT).close()
                except OSError as error:
                    return f"Gloo's address, {address[0]}, cannot be reached: {summarize(error)}"
                return None
    return None


def _fault_on_gpus() -> str | None:
    """Some builds crash on a GPU tensor, even alone. So a pass holds for as long as the build."""
    if "deepspeed" in sys.modules and DEEPSPEEDS_COPIES.applies:
        return "DeepSpeed's path for Gloo gives wrong results on GPUs"
    settings = {name: value for name, value in os.environ.items() if name.startswith("GLOO_")}
    key = cache.digest(STOCK_GLOO.name, torch.__version__, torch.__file__, settings)
    if not (result := cache.recall(key)):
        device = f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
        alone = [RankFacts(socket.gethostname(), device, built_with=built_with())]
        variables = this_machine().variables_in_force()
        result = run_probe(STOCK_GLOO, alone, probe_timeout(), variables=variables)
        if not result.conclusive:  # The GPU is busy or full. At worst Gloo crashes, as without us.
            return None
        cache.remember(key, result)
    return result.failure


if __name__ == "__main__":  # For `anyreduce enable`, so that no program has to wait for the trial.
    if built_with():
        fault_of_gloo(with_peers=False, on_gpus=True)
