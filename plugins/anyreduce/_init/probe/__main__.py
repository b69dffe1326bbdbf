"""The child: forms a real group on the real device, and checks the values that come back."""

import faulthandler
import json
import os
import sys
import threading
from collections.abc import Callable

import torch

from anyreduce._backends.base import Backend
from anyreduce._backends.gloo import Gloo
from anyreduce._backends.nccl import Nccl
from anyreduce._backends.self_test import check_values
from anyreduce._backends.shm.backend import Shm
from anyreduce._errors import BackendError
from anyreduce._init.probe.child import FAILED, PASSED, READY, STOCK_GLOO, Job
from anyreduce._log import summarize
from anyreduce._process.child import report_to_parent
from anyreduce._rendezvous.config import RendezvousConfig, new_token
from anyreduce._rendezvous.rendezvous import Rendezvous, join_rendezvous
from anyreduce._rendezvous.sockets import listen
from anyreduce._rendezvous.store import shared_store

# 8 MiB. NCCL sends small messages another way, which can work when the main one does not.
_ELEMENTS = 2 << 20


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    device = torch.device(job.device)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(2 * _ELEMENTS, device=device).cpu()
        listener = listen(0, local=job.local) if job.rank == 0 else None
        _say(READY, f"{listener.getsockname()[1]} {new_token()}" if listener else "")
        if not (line := sys.stdin.readline()):
            return
        _end_when_abandoned(job.timeout)
        port, token = line.split()
        config = RendezvousConfig(job.rank, job.world_size, job.address, int(port), token, listener)
        # Longer than the parent waits, so that a hang is reported as one.
        with join_rendezvous(config, 2 * job.timeout) as rendezvous:
            connect = _prepare(job, device, rendezvous)
        collectives = connect()
        check_values(collectives, device, _ELEMENTS)
    except BackendError as error:
        _say(FAILED, str(error))
    except Exception as error:
        _say(FAILED, f"raised {summarize(error.__cause__ or error)}")
    else:
        _say(PASSED)
    sys.stdin.readline()  # The other children may still need this one's connections.


def _say(state: str, detail: str = "") -> None:
    report_to_parent([state, detail])


def _prepare(job: Job, device: torch.device, rendezvous: Rendezvous) -> Callable[[], Backend]:
    """A library is started once the meeting is over, so that its error is each rank's own."""
    if job.backend == "shm":
        shm = Shm.open(rendezvous, job.reduction)
        return lambda: shm
    place = shared_store(rendezvous, local=job.local), job.rank, job.world_size
    if job.backend == "gloo":
        address = rendezvous.agree_on_own_address()
        return lambda: Gloo(*place, rendezvous.timeout, address=address)
    library = "gloo" if job.backend == STOCK_GLOO else "nccl"
    return lambda: Nccl(*place, device, rendezvous.timeout, library)


def _end_when_abandoned(timeout: float) -> None:
    """A hung child must not outlive a parent that was killed, and go on holding the GPU."""
    faulthandler.dump_traceback_later(2 * timeout, exit=True)  # Works while the GIL is held.

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    if sys.platform != "win32":  # There, a pending read of stdin stalls the loading of DLLs.
        threading.Thread(target=exit_with_parent, daemon=True).start()


if __name__ == "__main__":
    main()
    os._exit(0)  # Taking down a broken backend can hang.
